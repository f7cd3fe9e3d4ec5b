"""The two model steps of a short report."""

import dspy


class Plan(dspy.Signature):
    """Name the two companies to look up for this request."""

    request: str = dspy.InputField()
    first: str = dspy.OutputField()
    second: str = dspy.OutputField()


class Summarize(dspy.Signature):
    """Say in one sentence what each of the two companies makes."""

    findings: list[str] = dspy.InputField()
    summary: str = dspy.OutputField()
