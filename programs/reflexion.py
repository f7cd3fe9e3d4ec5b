"""An attempt at a word problem, a check that needs no label, and the lesson drawn from a failure."""

import re

import dspy

from programs.calculator import Expression, calculate

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")


class Attempt(dspy.Signature):
    """Write one expression that solves the problem, such as a * b - c. Follow the lessons."""

    question: str = dspy.InputField()
    lessons: str = dspy.InputField()
    expression: Expression = dspy.OutputField()


class Reflect(dspy.Signature):
    """The attempt failed. Say in one short sentence what to do differently."""

    question: str = dspy.InputField()
    attempt: str = dspy.InputField()
    fault: str = dspy.InputField()
    lesson: str = dspy.OutputField()


def check(question: str, expression: str) -> tuple[str | None, str | None]:
    """The expression's value, and its fault if any. Like a unit test, this can catch errors but not prove it right."""
    value, used = calculate(expression), _numbers(expression.partition("=")[0])
    if not value:
        return None, value["message"]
    if unused := [text for number, text in _numbers(question).items() if number not in used]:
        return value, f"It does not use {' or '.join(unused)}."
    return value, "The result is negative." if value.startswith("-") else None


def _numbers(text: str) -> dict[float, str]:
    return {float(found.replace(",", "")): found for found in _NUMBER.findall(text)}
