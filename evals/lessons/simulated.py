"""A simulated model for the multi-hop task. It reads only its prompt: no label, and no passage that was not found.

It is built to have the habits that the lessons are about, so it shows how they work and proves nothing of real models.
Its chances are drawn from a hash of the prompt. The same prompt gets the same reply, and any other demos draw afresh.
"""

import random
import re
from dataclasses import dataclass, field, fields
from typing import Any

from kit import KitError
from kit.testing import Prompt
from programs.multihop import is_good_query

# A word of the question, the pattern of the name that it leads to (if it needs a second passage), and of the fact.
_KINDS = {
    "born": (r"by (\w+ \w+)", r"born in (\w+)"),
    "study": (r"by (\w+ \w+)", r"studied (\w+)"),
    "river": (r"based in (\w+)", r"river (\w+)"),
    "known": (r"based in (\w+)", r"known for its (\w+)"),
    "make": (None, r"makes (\w+)"),
    "Who": (None, r"by (\w+ \w+)"),
}


def _knob(chance: float, of: str) -> Any:
    return field(default=chance, metadata={"of": of})


@dataclass(frozen=True)
class Reader:
    """Each knob is a chance from 0 to 1."""

    bare_answer_alone: float = _knob(0.3, "a bare answer, not a sentence, when there is no demo to imitate")
    good_query_alone: float = _knob(0.4, "naming the next thing to look up, not echoing the question, with no demo")
    imitation: float = _knob(0.9, "following the style, good or bad, of one of its demos, drawn at random")
    reading: float = _knob(0.85, "finding a fact that is in its context")

    def __post_init__(self) -> None:
        for knob in fields(self):
            if not 0 <= getattr(self, knob.name) <= 1:
                raise KitError(f"{knob.name} is a chance from 0 to 1, not {getattr(self, knob.name)}.")

    def __call__(self, prompt: Prompt) -> dict[str, str]:
        rng = random.Random(f"{prompt.text} {prompt.seed if prompt.temperature else ''}")
        demo = rng.choice(prompt.demos) if prompt.demos and rng.random() < self.imitation else None
        question, passages = prompt.inputs["question"], prompt.inputs["context"].splitlines() or [""]
        link, fact = next(patterns for word, patterns in _KINDS.items() if word in question)
        name = _first(link or r"based in (\w+)", passages[:1])
        if "name" in prompt.output_fields:
            is_good = is_good_query(demo["question"], demo["name"]) if demo else rng.random() < self.good_query_alone
            return {"name": name if is_good else question}

        relevant = [passage for passage in passages if passage.startswith(name)] if link else passages[:1]
        answer = _first(fact, relevant) if rng.random() < self.reading else "unknown"
        is_bare = is_bare_answer(demo["answer"]) if demo else rng.random() < self.bare_answer_alone
        return {"answer": answer if is_bare else f"From the context, the answer is {answer}."}


def is_bare_answer(answer: str) -> bool:
    """Whether it has the form of a label, right or wrong. Every label is a word or two."""
    return 1 <= len(answer.split()) <= 2


def _first(pattern: str, passages: list[str]) -> str:
    found = re.search(pattern, "\n".join(passages))
    return found[1] if found else "unknown"
