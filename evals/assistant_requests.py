"""Requests to the voice assistant, generated from wordings and values, each with the call that it should lead to.

`python -m evals.assistant_requests` writes them to train.csv, val.csv and test.csv.
"""

import csv
import json
import random
from pathlib import Path
from typing import Any

VALUES: dict[str, list[Any]] = {
    "city": "Oslo Lima Cairo Perth Osaka Quito Dublin Nairobi Boston Porto Hanoi Zurich Accra Denver Riga".split(),  # noqa: SIM905
    "minutes": list(range(2, 60)),
    "room": ["kitchen", "hall", "bedroom", "garage", "attic", "bathroom", "study", "porch", "cellar"],
    "state": ["on", "off"],
    "item": ["lemons", "eggs", "bagels", "onions", "apples", "batteries", "tomatoes", "sponges", "pears"],
    "quantity": list(range(2, 13)),
}
ARGUMENTS = {"weather": ["city"], "timer": ["minutes"], "light": ["room", "state"], "order": ["item", "quantity"]}
# The last three wordings of each tool are kept for the test.
WORDINGS = {
    "weather": [
        "Will it rain in {city}?",
        "Do I need a coat in {city} today?",
        "How warm is {city} right now?",
        "I fly to {city} tonight, what should I wear?",
        "Any snow expected in {city}?",
        "Is it windy in {city}?",
        "Should I pack an umbrella for {city}?",
        "How cold does {city} get this evening?",
    ],
    "timer": [
        "Wake me in {minutes} minutes.",
        "The rice needs {minutes} minutes, tell me when.",
        "Give me a shout after {minutes} minutes.",
        "Count down {minutes} minutes.",
        "Ring in {minutes} minutes, please.",
        "Let me know when {minutes} minutes are up.",
        "The cake comes out in {minutes} minutes, remind me.",
        "Beep once {minutes} minutes have passed.",
    ],
    "light": [
        "Turn {state} the lamp in the {room}.",
        "I want the {room} lamps {state}.",
        "Lights {state} in the {room}.",
        "Could you put the {room} bulb {state}?",
        "In the {room}, flick the lights {state}.",
        "Switch the {room} lamp {state}, please.",
        "Make sure the lights are {state} in the {room}.",
        "The {room} lighting should be {state} now.",
    ],
    "order": [
        "We are out of {item}, get {quantity}.",
        "Have {quantity} {item} sent over.",
        "I need {quantity} more {item}.",
        "Get me {quantity} {item} from the shop.",
        "Restock the {item}, {quantity} should do.",
        "Pick up {quantity} {item} for us.",
        "We have no {item} left, so bring {quantity}.",
        "Can I have {quantity} {item} by tomorrow?",
    ],
}


def generate(count: int, held_out: bool, seed: int = 0) -> list[dict[str, Any]]:
    """Distinct requests, taking the tools in turn."""
    chance, rows = random.Random(seed), dict[str, dict[str, Any]]()
    while len(rows) < count:
        tool = list(WORDINGS)[len(rows) % len(WORDINGS)]
        args = {name: chance.choice(VALUES[name]) for name in ARGUMENTS[tool]}
        text = chance.choice(WORDINGS[tool][-3:] if held_out else WORDINGS[tool][:-3]).format(**args)
        rows[text] = {"text": text, "tool": tool, "args": args}
    return list(rows.values())


def splits(seed: int = 0, test: int = 48, train: int = 48, val: int = 24) -> dict[str, list[dict[str, Any]]]:
    seen = generate(train + val, held_out=False, seed=seed)
    return {"train": seen[:train], "val": seen[train:], "test": generate(test, held_out=True, seed=seed)}


if __name__ == "__main__":
    if taken := [f"{name}.csv" for name in splits() if Path(f"{name}.csv").exists()]:
        raise SystemExit(f"{taken[0]} exists. Move it, or run this in another folder.")
    for name, rows in splits().items():
        with Path(f"{name}.csv").open("w", newline="") as file:
            cells = ([row["text"], row["tool"], json.dumps(row["args"])] for row in rows)
            csv.writer(file).writerows([["text", "tool", "args"], *cells])
        print(f"Wrote {len(rows)} rows to {name}.csv")
