"""A graph for each kind of value that a demo can hold. Run as a script, it prints what saved programs send."""

import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import random
import sys
import uuid
from typing import Any

import dspy
import numpy
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from PIL import Image
from pydantic import BaseModel

import kit
from kit.testing import scripted_lm
from tests.shapes import chain


class Colour(enum.Enum):
    RED = enum.auto()


class Place(BaseModel):
    name: str
    since: datetime.date


@dataclasses.dataclass
class Point:
    x: float
    label: str


class Described:
    def __init__(self, text):
        self.text = text

    def __str__(self):
        return f"Described: {self.text}"


TEXTS = ["", "plain", " é\n\tü ", "«quoted»", "SET password=:new_hash", "password_reset", '{"a": 1}', "[REDACTED]", "𝄞"]
LEAVES = [
    lambda rng: rng.choice(TEXTS),
    lambda rng: rng.choice([0, -7, 2**70, 0.1, 1e300, -0.0, float("inf"), float("nan"), True, None]),
    lambda rng: rng.choice([decimal.Decimal("1.10"), uuid.UUID(int=7), pathlib.PurePosixPath("a/b"), b"bytes", 1j]),
    lambda rng: rng.choice([datetime.datetime(2020, 1, 2, 3, 4), datetime.date(2020, 1, 2), datetime.timedelta(3)]),
    lambda rng: rng.choice([Colour.RED, numpy.float32(0.5), numpy.arange(3), Described(rng.choice(TEXTS))]),
    lambda rng: Place(name=rng.choice(TEXTS), since=datetime.date(2020, 1, 2)),
    lambda rng: Point(rng.random(), rng.choice(TEXTS)),
    lambda rng: Document(rng.choice(TEXTS), metadata={"page": 1}),
    lambda rng: rng.choice([HumanMessage, AIMessage])(rng.choice(TEXTS), id="1"),
    lambda rng: dspy.Example(text=rng.choice(TEXTS)),
    lambda rng: dspy.Image(Image.new("RGB", (2, 2), rng.randrange(256))),
]
ADAPTERS = [None, dspy.ChatAdapter(), dspy.JSONAdapter()]


def value(rng, depth=2):
    if not depth or rng.random() < 0.5:
        return rng.choice(LEAVES)(rng)
    items = [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, tuple(items), dict(enumerate(items)), dict(zip("za", items, strict=False)), {1, 2}])


def case(seed):
    """A graph whose call gets a value of its own for each question, and the adapter to format it."""
    rng = random.Random(seed)
    given = (rng.choice([str, Any]), dspy.InputField())
    predictor = dspy.Predict(dspy.Signature({"given": given, "answer": dspy.OutputField()}))

    def ask(state):
        return predictor(given=value(random.Random(f"{seed} {state['question']}"))).toDict()

    return chain(ask), rng.choice(ADAPTERS)


def request(run, adapter):
    with dspy.context(lm=(model := scripted_lm({"answer": "ok"})), adapter=adapter, warn_on_type_mismatch=False):
        run()
    return model.prompts[-1].messages


if __name__ == "__main__":
    sent = {}
    for seed in sys.argv[1:]:
        graph, adapter = case(int(seed))
        tuned = kit.load(f"{seed}.json", graph).graph
        sent[seed] = request(lambda tuned=tuned: tuned.invoke({"question": "new"}), adapter)
    print(json.dumps(sent))
