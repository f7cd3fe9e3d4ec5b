"""The model steps around a plan: making it, reviewing its results, and giving the answer."""

from typing import Annotated

import dspy
from pydantic import Field

MAX_STEPS = 4  # DSPy does not check a list's length, so the graph cuts a longer plan too.


class Plan(dspy.Signature):
    """List the fewest steps that solve the problem, such as ["Multiply a by b.", "Add c to that."]. Heed the review."""

    question: str = dspy.InputField()
    review: str = dspy.InputField()
    plan: Annotated[list[str], Field(min_length=1, max_length=MAX_STEPS)] = dspy.OutputField()


class ReviewResults(dspy.Signature):
    """Do the results answer the question? If not, say in one short sentence what is missing."""

    question: str = dspy.InputField()
    results: list[str] = dspy.InputField()
    complete: bool = dspy.OutputField()
    missing: str = dspy.OutputField()


class Finalize(dspy.Signature):
    """Copy the number that answers the question from the results."""

    question: str = dspy.InputField()
    results: list[str] = dspy.InputField()
    answer: float = dspy.OutputField()
