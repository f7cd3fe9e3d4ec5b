"""Understanding what a player says to a character, and putting the character's answer into words."""

import re
from typing import Any, Literal, NotRequired, TypedDict

import dspy

import kit
from programs.claims import Claim

_DEMOS = [
    ("On day 2 the drum was in the attic.", "tell", "drum", "attic"),
    ("Where is the old saddle now?", "ask", "old saddle", ""),
    ("Forget what I said about the flute.", "forget", "flute", ""),
    ("The helmet is at the mill.", "tell", "helmet", "mill"),
]


class Line(TypedDict):
    speaker: str
    today: int
    text: str
    private: NotRequired[bool]


def check_line(state: Line) -> None:
    given: dict[str, Any] = {"private": False, **state}
    for name, kind in {"speaker": str, "today": int, "text": str, "private": bool}.items():
        if type(given.get(name)) is not kind:
            example = "speaker=mira, today=5, text='Where is the key?' and, if you like, private=true"
            raise kit.KitError(f"The line's {name} must be of type {kind.__name__}. Give, for example, {example}.")


class Understand(dspy.Signature):
    """Does the text tell where a thing is, ask where it is, or say to forget it? Copy the thing and the place."""

    text: str = dspy.InputField()
    intent: Literal["tell", "ask", "forget"] = dspy.OutputField()
    thing: str = dspy.OutputField()
    place: str = dspy.OutputField()


class Listener(dspy.Module):
    """The model picks the words and code checks them, so that nothing is stored or erased on its word alone."""

    def __init__(self) -> None:
        super().__init__()
        self.understand = dspy.Predict(Understand)
        self.understand.demos = [dspy.Example(dict(zip(Understand.fields, demo, strict=True))) for demo in _DEMOS]

    def forward(self, text: str, today: int) -> dspy.Prediction:
        heard = self.understand(text=text)
        thing, place, day = _plain(heard.thing), _plain(heard.place), _day(text, today)
        intent = _checked(heard.intent, text)
        needed = [thing, place] if intent == "tell" else [thing]
        was_said = all(words and f" {words} " in f" {_plain(text)} " for words in needed)
        if not was_said or day is None or day > today:
            intent = "unclear"
        return dspy.Prediction(intent=intent, thing=thing, place=place, day=day)


def recollection(thing: str, claims: list[Claim]) -> dict[str, Any]:
    places = sorted({claim.place for claim in claims})
    if not places:
        return {"places": [], "reply": f"I have not heard where the {thing} is.", "status": "unknown"}
    reports = "; ".join(dict.fromkeys(f"{claim.source} says the {claim.place}" for claim in claims))
    reply = f"For the {thing} on day {claims[0].event_day}, {reports}."
    return {"places": places, "reply": reply, "status": "answered" if len(places) == 1 else "conflict"}


def _checked(intent: str, text: str) -> str:
    """A misreading must not store a question or erase a memory."""
    if intent == "forget" and not re.search(r"(?<!dont )(?<!don t )(?<!not )(?<!never )\bforget\b", _plain(text)):
        return "unclear"
    return "ask" if intent == "tell" and text.rstrip().endswith("?") else intent


def _day(text: str, today: int) -> int | None:
    """The day that the text is about, or None if it names several."""
    days = {int(number) for number in re.findall(r"\bday\s+(\d{1,9})\b", text, re.IGNORECASE)}
    days |= {today - 1} if re.search(r"\byesterday\b", text, re.IGNORECASE) else set()
    return None if len(days) > 1 else next(iter(days), today)


def _plain(text: str) -> str:
    return " ".join(word for word in re.findall(r"\w+", text.casefold()) if word not in ("a", "an", "the"))
