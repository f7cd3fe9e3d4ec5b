"""A plan whose steps stand in for each other's results, and the two model steps around it."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import dspy
from pydantic import Field

MAX_STEPS = 6  # DSPy does not check a list's length, so the graph cuts a longer plan too.
Calculation = Annotated[str, Field(pattern=r"^[0-9#(-][0-9#+*/(). -]{0,59}$")]
_PLACEHOLDER = re.compile(r"#\d+")


class PlanCalculations(dspy.Signature):
    """List the calculations that solve the problem. #1 stands for the first result, as in ["a * b", "#1 - c"]."""

    question: str = dspy.InputField()
    calculations: Annotated[list[Calculation], Field(min_length=1, max_length=MAX_STEPS)] = dspy.OutputField()


class SolveFromEvidence(dspy.Signature):
    """Copy the result that answers the question from the evidence."""

    question: str = dspy.InputField()
    evidence: str = dspy.InputField()
    answer: float = dspy.OutputField()


def ready(calculations: Sequence[str], results: Mapping[str, str | None]) -> dict[str, str]:
    """The steps that can run now, filled in. One that needs a failed, unknown or circular result never can."""
    return {
        name: _filled(step, results)
        for name, step in _named(calculations).items()
        if name not in results and all(results.get(needed) for needed in _PLACEHOLDER.findall(step))
    }


def evidence(calculations: Sequence[str], results: Mapping[str, str | None]) -> list[str]:
    steps = _named(calculations).items()
    return [f"{_filled(step, results)} = {results[name]}" for name, step in steps if results.get(name)]


def _named(calculations: Sequence[str]) -> dict[str, str]:
    return {f"#{number}": step for number, step in enumerate(calculations, 1)}


def _filled(step: str, results: Mapping[str, str | None]) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: str(results[placeholder[0]]), step)
