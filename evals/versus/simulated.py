"""The simulated model of a run without --lm. It reads only its prompt, and is made to reach every branch."""

import random

from evals.lessons.simulated import Reader
from kit.testing import Prompt

TICKETS = [
    "I was charged twice for one order.",
    "My parcel is two weeks late.",
    "The heater caught fire and burnt my hand.",
    "I want to return these boots.",
    "I forgot my password.",
    "asdf ???",
]
_CATEGORIES = {"charged": "billing", "parcel": "delivery", "fire": "urgent", "return": "returns", "password": "login"}
# By a word of the policy: the objection to the first draft, the second and the third.
_REVIEWS = {
    "charges": ["none"] * 3,
    "parcels": ["rude", "none", "none"],
    "returned": ["rude"] * 3,
    "link": ["rude", "wrong number", "policy missing"],
}


def reply(prompt: Prompt) -> dict[str, str] | str:
    given, rng = prompt.inputs, random.Random(prompt.text)
    match prompt.output_fields:
        case ["category"]:
            known = ({"category": name} for word, name in _CATEGORIES.items() if word in given["ticket"])
            return next(known, "I cannot tell.")
        case ["reply"]:
            return {"reply": f"Sorry. {given['policy']} (Mended: {given['fault']}.)"}
        case ["objection"]:
            draft = next(n for n, fault in enumerate(["none", "rude", "wrong number"]) if fault in given["draft"])
            return {"objection": next(each[draft] for word, each in _REVIEWS.items() if word in given["policy"])}
        case ["say"]:
            return {"say": f"I have heard\n{len(given['heard'])} things, and trust {rng.randrange(100)}% of them."}
        case ["vote"]:
            return {"vote": rng.choice(given["choices"])} if rng.random() < 0.9 else "I cannot decide."
    return Reader()(prompt)
