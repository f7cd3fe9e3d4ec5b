"""A search over code for multi-hop questions, graded on questions that it never practised: kit run evals/evolve.py

Each row is one search, in an encyclopedia of its own. It needs the kit's extra `examples`. An evaluation pauses like
any run, unless you approve all proposals beforehand: kit eval evals/evolve.py --on-interrupt true
"""

from statistics import fmean
from typing import Any

import dspy

import kit
from evals.encyclopedia import generate
from evals.splits import cut
from graphs.evolve import build
from programs.evolve import Problem

TRAIN, VAL, TEST = 8, 6, 12
PRACTICE = HELD_OUT = 6  # One question of each kind.


def problem_of(seed: int) -> Problem:
    book = generate(PRACTICE + HELD_OUT, seed)
    return Problem(book.passages, book.questions[:PRACTICE], [row["question"] for row in book.questions[PRACTICE:]])


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    rows = [
        {"seed": each, "expected": [row["answer"] for row in generate(PRACTICE + HELD_OUT, each).questions[PRACTICE:]]}
        for each in range(1000 * seed, 1000 * seed + TRAIN + VAL + test)
    ]
    return cut(kit.examples(rows, inputs="seed"), TRAIN, VAL)


def metric(example: dspy.Example, prediction: dspy.Prediction) -> float:
    """The share of the held-out questions that the best candidate answered."""
    pairs = zip(example.expected, prediction.answers, strict=True)
    return fmean(
        kit.graders.exact_match()(dspy.Example(answer=one), dspy.Prediction(answer=said)) for one, said in pairs
    )


graph = build(problem_of, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=metric, real_tools=["admit"], lm=kit.lm("local", max_tokens=256), **sample())
