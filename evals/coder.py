"""Small projects with one wrong function each, graded by tests that are in no workspace: kit eval evals/coder.py

An evaluation applies nothing. The grader makes the proposed edit in a throwaway copy.
"""

import functools
from pathlib import Path
from typing import Any

import dspy

import kit
from evals.functions import Function, failed_test, generate
from evals.splits import cut
from graphs.coder import graph
from kit.files import write_atomically
from programs.workspace import replace_once

TRAIN, VAL, TEST = 24, 18, 24
HELPERS = [
    "def is_blank(line):\n    return not line.strip()\n",
    "def last(items):\n    return items[-1]\n",
    "def total(items):\n    return sum(items)\n",
    "def title(words):\n    return words.title()\n",
]


def project(number: int, function: Function) -> dict[str, Any]:
    module, caller = [("core", "report"), ("tools", "app"), ("rules", "shop")][number // 6 % 3]
    parts = [function.wrong, HELPERS[number % len(HELPERS)]]
    files = {
        f"{module}.py": "\n\n".join(parts[:: 1 if number % 5 % 2 else -1]),
        f"{caller}.py": f"from {module} import {function.name}\n",
    }
    return {
        "workspace": f".kit/coder/{function.name}",
        "task": f"Fix {function.name}({function.parameter}). It should return {function.returns}.",
        "files": files,
        "faulty_file": f"{module}.py",
        "function": function.name,
        "tests": function.tests,
    }


def with_workspaces(rows: list[dict[str, Any]]) -> list[dspy.Example]:
    """The rows of a split, with their workspaces written afresh."""
    for row in rows:
        for path, text in row["files"].items():
            write_atomically(Path(row["workspace"], path), text)
    return kit.examples(rows, inputs=["workspace", "task"])


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    edit = prediction.edit
    if not edit or edit["path"] not in example.files:
        return dspy.Prediction(score=0, feedback=f"No edit of the project was proposed: {prediction.status}.")
    files = example.files | {edit["path"]: replace_once(example.files[edit["path"]], edit["old"], edit["new"])}
    failure = failed_test(files, example.faulty_file, example.function, example.tests)
    return dspy.Prediction(score=failure is None, feedback=failure)


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    projects: list[Any] = [project(*pair) for pair in enumerate(generate(TRAIN + VAL + test, seed))]
    return {name: functools.partial(with_workspaces, rows) for name, rows in cut(projects, TRAIN, VAL).items()}


checks = {"choose": lambda example, step: step.update.get("path") == example.faulty_file}
task = kit.Task(graph=graph, metric=metric, checks=checks, lm=kit.lm("local", max_tokens=96), **sample())
