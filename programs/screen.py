"""The model step of an agent that works a page, the policy on its actions, and the check of its claim to be done."""

from typing import Any, Literal

import dspy

import kit
from programs.browser import Action, Element, Observation
from programs.settings_site import DEFAULTS, DELETE, Settings

DONE = "done"
Kind = Literal["click", "type", "done"]


class ActOnPicture(dspy.Signature):
    """Take the next action on the settings page: change what the request asks, click Save, and then say done."""

    picture: dspy.Image = dspy.InputField()
    size: str = dspy.InputField(desc="Of the picture. x and y count its pixels from the top left.")
    request: str = dspy.InputField()
    steps: str = dspy.InputField()
    action: Kind = dspy.OutputField()
    x: int = dspy.OutputField()
    y: int = dspy.OutputField()
    text: str = dspy.OutputField(desc="What to type, in place of the field's text.")


class ActOnElements(dspy.Signature):
    """Take the next action on the settings page: change what the request asks, click Save, and then say done."""

    page: str = dspy.InputField()
    request: str = dspy.InputField()
    steps: str = dspy.InputField()
    action: Kind = dspy.OutputField()
    element: str = dspy.OutputField()
    text: str = dspy.OutputField()


class Operator(dspy.Module):
    """Whether it gets a picture or elements, it answers with a point in the picture."""

    def __init__(self) -> None:
        super().__init__()
        self.by_picture, self.by_elements = dspy.Predict(ActOnPicture), dspy.Predict(ActOnElements)
        self.by_elements.demos = _demos()

    def forward(self, request: str, seen: Observation, steps: list[str]) -> dspy.Prediction:
        given = {"request": request, "steps": "\n".join(steps) or "none yet"}
        if seen["png"]:
            said = self.by_picture(picture=dspy.Image(seen["png"]), size="{} x {}".format(*seen["size"]), **given)
            return dspy.Prediction(action=Action(kind=said.action, x=said.x, y=said.y, text=said.text))
        one_of: Any = Literal
        named = {element["name"]: element for element in seen["elements"]}
        signature = self.by_elements.signature.with_updated_fields("element", type_=one_of[tuple(sorted(named))])
        said = self.by_elements(
            page="\n".join([*map(_line, seen["elements"]), seen["note"]]), **given, signature=signature
        )
        chosen = named[said.element]
        return dspy.Prediction(action=Action(kind=said.action, x=chosen["x"], y=chosen["y"], text=said.text))


def _line(element: Element) -> str:
    return f"{element['role']} {element['name']}" + (f": {element['value']}" if element["role"] != "button" else "")


def _demos() -> list[dspy.Example]:
    """They show a small model the three moves, on a page that has none of the site's settings."""
    page, title, hints = (
        "checkbox Hints: {}\ntextbox Title: {}\nbutton Save\n{}",
        "Set Title to Notes.",
        "Turn Hints on.",
    )
    shown = [
        (("off", "Notes", "Saved"), title, "typed Notes into Title\nclicked Save", DONE, "Save", ""),
        (("off", "Draft", "Saved"), title, "none yet", "type", "Title", "Notes"),
        (("off", "Draft", "Saved"), hints, "none yet", "click", "Hints", ""),
        (("on", "Draft", "Unsaved changes"), hints, "clicked Hints", "click", "Save", ""),
    ]
    names = list(ActOnElements.fields)
    return [dspy.Example(**dict(zip(names, (page.format(*state), *rest), strict=True))) for state, *rest in shown]


def refusal(action: Action, target: Element | None, size: list[int]) -> str | None:
    """The policy: why an action may not happen. `target` is the control that it would really reach."""
    if not (0 <= action["x"] < size[0] and 0 <= action["y"] < size[1]):
        return f"({action['x']}, {action['y']}) is outside the picture"
    if target is None:
        return f"there is no control at ({action['x']}, {action['y']})"
    if target["name"] == DELETE:
        return "deleting the account is not allowed"
    if action["kind"] == "type" and target["role"] != "textbox":
        return f"{target['name']} takes no text"
    return None


def check_wanted(wanted: Any) -> None:
    known = isinstance(wanted, dict) and all(type(value) is type(DEFAULTS.get(name)) for name, value in wanted.items())
    if not known:
        raise kit.KitError(f"`wanted` must give new values for some of these settings: {DEFAULTS}. Not {wanted!r}.")


def faults(saved: Settings, wanted: Settings) -> list[str]:
    """What the server holds that it should not. Whatever was not asked for must be as it was."""
    shown = {True: "on", False: "off", None: "nothing"}
    wrong = {name: saved.get(name) for name, value in (DEFAULTS | wanted).items() if saved.get(name) != value}
    return [f"{name} is saved as {value if isinstance(value, str) else shown[value]}" for name, value in wrong.items()]
