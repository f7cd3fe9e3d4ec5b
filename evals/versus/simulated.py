"""The simulated model of a run without --lm. It reads only its prompt, and is made to reach every branch."""

import random
import re
from collections.abc import Callable
from itertools import batched
from typing import Any

from evals.lessons.simulated import Reader
from evals.versus.mini_format import JSONFormat, TagFormat, from_tags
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


class _MiniPrompt(Prompt):
    """A prompt in the minis' format. `Prompt` reads only DSPy's."""

    @property
    def output_fields(self) -> list[str]:
        return re.findall(r"^- (\w+) ", self.messages[0]["content"].partition("You write:")[2], re.MULTILINE)

    @property
    def inputs(self) -> dict[str, Any]:
        return from_tags(self.messages[-1]["content"])

    @property
    def demos(self) -> list[dict[str, Any]]:
        return [
            from_tags(user["content"] + said["content"]) for user, said in batched(self.messages[1:-1], 2, strict=True)
        ]


def in_either_format(play: Callable[[Prompt], Any]) -> Callable[[Prompt], Any]:
    """Lets a script for `scripted_lm` read and answer the minis' format too."""

    def reply(prompt: Prompt) -> Any:
        system = prompt.messages[0]["content"]
        for form in TagFormat(), JSONFormat():
            if system.endswith(form.how_to_reply):
                said = play(read := _MiniPrompt(prompt.messages, prompt.temperature, prompt.seed))
                return said if isinstance(said, str) else form.write({name: said[name] for name in read.output_fields})
        return play(prompt)

    return reply


@in_either_format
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
