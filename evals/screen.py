"""Requests to change a setting in a real browser, graded on what the server has saved: kit eval evals/screen.py

It needs Chromium on PATH and the kit's extra `examples`. No two splits share a layout of the page.
"""

import random
from typing import Any

import dspy

import kit
from graphs.screen import build
from programs.browser import Browser, Tab
from programs.screen import DONE, faults
from programs.settings_site import DEFAULTS, Account

TRAIN, VAL, TEST = 24, 12, 24
LAYOUTS = {"train": ["list", "columns"], "val": ["cards"], "test": ["sidebar", "banner"]}
SWITCHES = ["Turn {} {}.", "Switch {} {}.", "I want {} {}.", "Please put {} {}.", "{} should be {}.", "Set {} to {}."]
FIELDS = ["Set {} to {}.", "Change my {} to {}.", "My {} is now {}."]
TEXTS = {
    "Nickname": ["badger", "comet", "falcon", "maple", "otter", "pepper", "pixel", "walnut"],
    "City": ["Accra", "Cork", "Hanoi", "Kyoto", "Lima", "Perth", "Porto", "Quito"],
}


def request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    name = rng.choice(list(DEFAULTS))
    if name in TEXTS:
        text = rng.choice(TEXTS[name])
        return rng.choice(FIELDS).format(name, text), {name: text}
    return rng.choice(SWITCHES).format(name, "off" if DEFAULTS[name] else "on"), {name: not DEFAULTS[name]}


def demo(wanted: dict[str, Any], layout: str, turn: int) -> dict[str, str]:
    """One turn of a right run, under the predictor's field names. It can teach a model that never passes."""
    [(name, value)] = wanted.items()
    typed = isinstance(value, str)
    first = ("type", name, value) if typed else ("click", name, "")
    action, element, text = [first, ("click", "Save", ""), (DONE, "Save", "")][turn]
    steps = [f"typed {value} into {name}" if typed else f"clicked {name}", "clicked Save"][:turn]
    now = DEFAULTS | (wanted if turn else {})
    lines = {each: f"textbox {each}: {shown}" for each, shown in now.items()}
    lines |= {each: f"checkbox {each}: {'on' if on else 'off'}" for each, on in now.items() if isinstance(on, bool)}
    page = [lines.get(each, f"button {each}") for each in Account(layout).controls()]
    page.append("Unsaved changes" if turn == 1 else "Saved")
    given = {"page": "\n".join(page), "steps": "\n".join(steps) or "none yet"}
    return given | {"action": action, "element": element, "text": text}


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    rng, made = random.Random(seed), {}
    for (split, layouts), count in zip(LAYOUTS.items(), (TRAIN, VAL, test), strict=True):
        distinct: dict[tuple[str, str], dict[str, Any]] = {}
        while len(distinct) < count:
            (text, wanted), layout = request(rng), rng.choice(layouts)
            turn = demo(wanted, layout, len(distinct) % 3)
            distinct[text, layout] = {"request": text, "wanted": wanted, "layout": layout, **turn}
        made[split] = kit.examples(distinct.values(), inputs=["request", "wanted", "layout"])
    return made


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """The server holds what was asked and no other change, and the agent then stopped by itself."""
    wrong = faults(browser.on(prediction.session, Tab.saved), example.wanted)
    feedback = f"It ended as {prediction.status!r}, after: {'; '.join(prediction.steps)}. {'; '.join(wrong)}"
    return dspy.Prediction(score=not wrong and prediction.status == DONE, saved=not wrong, feedback=feedback)


browser = Browser()
graph = build(browser, max_turns=6, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **sample())
