"""Three members of a software team, who all read the same chat. Each starts with a demo of its part."""

import re

import dspy

STOP_WORD = "DONE"

_REQUEST = "Person: Write a Python function half(x) that returns x divided by 2."
_SPEC = "half(x) must return x divided by 2."
_CODE = "def half(x):\n    return x / 2"


class Specify(dspy.Signature):
    """You are the product manager. Say in one sentence what the code must do."""

    chat: list[str] = dspy.InputField()
    spec: str = dspy.OutputField()


class Implement(dspy.Signature):
    """You are the engineer. Write the Python function, and mend what the reviewer found."""

    chat: list[str] = dspy.InputField()
    code: str = dspy.OutputField()


class Review(dspy.Signature):
    """You are the reviewer. Approve the engineer's latest code if it does what was asked."""

    chat: list[str] = dspy.InputField()
    approved: bool = dspy.OutputField()
    comment: str = dspy.OutputField()


def product_manager() -> dspy.Predict:
    return _member(Specify, chat=[_REQUEST], spec=_SPEC)


def engineer() -> dspy.Predict:
    return _member(Implement, chat=[_REQUEST, said("Product manager", _SPEC)], code=_CODE)


def reviewer() -> dspy.Predict:
    chat = [_REQUEST, said("Product manager", _SPEC), said("Engineer", _CODE)]
    return _member(Review, chat=chat, approved=True, comment="It divides by 2.")


def said(speaker: str, text: str) -> str:
    """A line of the chat. Further lines are indented, so that none can pass for another speaker's."""
    lines = text.strip().splitlines()
    return "\n  ".join([f"{speaker}:", *lines]) if len(lines) > 1 else f"{speaker}: {text.strip()}"


def is_stop_word(text: str) -> bool:
    """Only on its own: "not done" is feedback."""
    return text.strip().rstrip(".!").casefold() == STOP_WORD.casefold()


def unfenced(code: str) -> str:
    fenced = re.search(r"^```\w*\n(.*?)^```", code, re.DOTALL | re.MULTILINE)
    return (fenced[1] if fenced else code).strip()


def _member(signature: type[dspy.Signature], **demo: object) -> dspy.Predict:
    member = dspy.Predict(signature)
    member.demos = [dspy.Example(demo)]
    return member
