"""Seeded word problems of two or three operations, labelled for each design that can solve them."""

import random
from typing import Any

import kit
from evals.splits import cut
from programs.calculator import calculate

TRAIN, VAL, TEST = 24, 12, 12
THINGS = ["apples", "books", "candles", "eggs", "marbles", "pencils", "stamps", "tickets"]
# A question, then each step in words and as a calculation, in which #1 is the result of the first.
KINDS = [
    (
        "A shop has {a} boxes of {b} {things}. It sells {c} {things}. How many are left?",
        [("Multiply {a} by {b}.", "{a} * {b}"), ("Subtract {c} from that.", "#1 - {c}")],
    ),
    (
        "A school buys {a} packs of {b} {things} and {c} packs of {d} {things}. How many does it buy in all?",
        [("Multiply {a} by {b}.", "{a} * {b}"), ("Multiply {c} by {d}.", "{c} * {d}"), ("Add the two.", "#1 + #2")],
    ),
    (
        "A stall sells {a} {things} on Monday and {b} on Tuesday, for {c} dollars each. How many dollars is that?",
        [("Add {a} and {b}.", "{a} + {b}"), ("Multiply that by {c}.", "#1 * {c}")],
    ),
    (
        "{ab} {things} are shared equally among {a} clubs. Each club then gets {c} more. How many does each have?",
        [("Divide {ab} by {a}.", "{ab} / {a}"), ("Add {c} to that.", "#1 + {c}")],
    ),
]


def problem(number: int, rng: random.Random) -> dict[str, Any]:
    a, b, c, d = rng.sample(range(12, 60), 4)
    values = {"a": a, "b": b, "c": c, "d": d, "ab": a * b, "things": rng.choice(THINGS)}
    question, steps = KINDS[number % len(KINDS)]
    plan, calculations = ([text.format(**values) for text in texts] for texts in zip(*steps, strict=True))
    expression = calculations[-1]
    for place, earlier in enumerate(calculations, 1):
        expression = expression.replace(f"#{place}", f"({earlier})")
    labels = {"plan": plan, "calculations": calculations, "expression": expression, "review": "none", "lessons": "none"}
    return {"question": question.format(**values), "answer": calculate.function(expression), **labels}


def splits(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    rng = random.Random(1 + seed)
    distinct: dict[str, dict[str, Any]] = {}
    while len(distinct) < TRAIN + VAL + test:
        row = problem(len(distinct), rng)
        distinct[row["question"]] = row
    return cut(kit.examples(distinct.values(), inputs="question"), TRAIN, VAL)
