"""Requests for a small function, graded by tests that no member sees: kit eval evals/team.py

The person of an evaluation accepts whatever arrives, so the score is the team's alone.
"""

from typing import Any

import dspy

import kit
from evals.functions import failed_test, generate
from evals.splits import cut
from graphs.team import build
from programs.team import STOP_WORD

TRAIN, VAL, TEST = 24, 18, 24


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """Working code that reached the person."""
    failure = failed_test({"work.py": prediction.code}, "work.py", example.function, example.tests)
    works, delivered = failure is None, prediction.status == "accepted"
    feedback = failure if delivered else f"Nothing reached the person: {prediction.status}."
    return dspy.Prediction(score=works and delivered, works=works, delivered=delivered, feedback=feedback)


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    requests = [
        {
            "request": f"Write a Python function {each.name}({each.parameter}) that returns {each.returns}.",
            "function": each.name,
            "tests": each.tests,
        }
        for each in generate(TRAIN + VAL + test, 1 + seed)
    ]
    return cut(kit.examples(requests, inputs="request"), TRAIN, VAL)


graph = build(checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(
    graph=graph,
    metric=metric,
    on_interrupt=lambda request: STOP_WORD,
    lm=kit.lm("local", max_tokens=96),
    **sample(),
)
