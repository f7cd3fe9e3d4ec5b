"""Solving a word problem."""

import dspy


class Solve(dspy.Signature):
    """Solve the word problem in a few short steps. The answer is a number."""

    question: str = dspy.InputField()
    answer: float = dspy.OutputField()
