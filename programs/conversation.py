"""The model steps of answering from search results, in a conversation."""

from collections.abc import Sequence

import dspy
from langchain_core.messages import BaseMessage

RECENT_MESSAGES = 4


class Understand(dspy.Signature):
    """Name the company or person that the question is about. Words like it or they point to the history."""

    history: str = dspy.InputField()
    question: str = dspy.InputField()
    query: str = dspy.OutputField()


class AnswerFromPassages(dspy.Signature):
    """Answer the question from the passages, in one or two words."""

    passages: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class Guess(dspy.Signature):
    """Answer in a few words, or say that you do not know."""

    history: str = dspy.InputField()
    question: str = dspy.InputField()
    guess: str = dspy.OutputField()


def recent(messages: Sequence[BaseMessage]) -> str:
    """What the last turns said, without the lines that list sources."""
    return " ".join(message.text.partition("\nSource ")[0] for message in messages[-RECENT_MESSAGES:]) or "none"
