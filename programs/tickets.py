"""The three model steps of a help desk."""

from typing import Literal

import dspy


class Triage(dspy.Signature):
    """Name the category of the support ticket. It is urgent if someone is hurt or in danger."""

    ticket: str = dspy.InputField()
    category: Literal["billing", "delivery", "returns", "login", "urgent"] = dspy.OutputField()


class Draft(dspy.Signature):
    """Reply to the ticket in two short sentences: apologise, then state the policy. Mend any fault named."""

    ticket: str = dspy.InputField()
    policy: str = dspy.InputField()
    fault: str = dspy.InputField()
    reply: str = dspy.OutputField()


class Review(dspy.Signature):
    """Name what is wrong with the draft, or none if it is polite and states the policy."""

    policy: str = dspy.InputField()
    draft: str = dspy.InputField()
    # Labels rather than prose, so that code can tell when an objection comes twice.
    objection: Literal["none", "policy missing", "wrong number", "rude"] = dspy.OutputField()
