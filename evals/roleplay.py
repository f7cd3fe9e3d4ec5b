"""A shopkeeper takes a bookkeeper through two sums, and the last solution is graded: kit eval evals/roleplay.py"""

import random
from itertools import product
from typing import Any

import dspy

import kit
from evals.splits import cut
from graphs.roleplay import build
from programs.roleplay import cast, exchange

TRAIN, VAL, TEST = 24, 18, 24


def problem(a: int, b: int, c: int, kind: int) -> dict[str, Any]:
    text, answer = [
        (f"Add {a} and {b}. Then multiply the result by {c}.", (a + b) * c),
        (f"Multiply {a} by {b}. Then add {c} to the result.", a * b + c),
        (f"Multiply {a} by {b}. Then subtract {c} from the result.", a * b - c),
    ][kind]
    return {"task": text, "answer": answer}


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    numbers = random.Random(seed).sample(list(product(range(2, 10), repeat=3)), TRAIN + VAL + test)
    problems = [problem(a, b, c, number % 3) for number, (a, b, c) in enumerate(numbers)]
    return cut(kit.examples(problems, inputs="task"), TRAIN, VAL)


# One worked conversation shows a small model how the turns go. No row has its numbers.
instructor, solver = cast("a shopkeeper", "a bookkeeper")
chat: list[str] = []
worked = "Add 10 and 1. Then multiply the result by 2."
for instruction, solution in [("Add 10 and 1.", "10 + 1 = 11"), ("Multiply 11 by 2.", "11 * 2 = 22")]:
    instructor.demos.append(dspy.Example(task=worked, chat=chat, instruction=instruction))
    solver.demos.append(dspy.Example(chat=chat, instruction=instruction, solution=solution))
    chat = [*chat, *exchange(instruction, solution)]
# Not last, since a small model leans to its last demo and would stop after one step.
instructor.demos.insert(0, dspy.Example(task=worked, chat=chat, instruction="DONE"))

graph = build(instructor, solver, max_turns=3)
metric = kit.graders.numeric("solution", "answer")
task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **sample())
