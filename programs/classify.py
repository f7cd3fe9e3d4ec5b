"""Choosing one label from a fixed list."""

from collections.abc import Sequence
from typing import Any, Literal

import dspy


class Classify(dspy.Signature):
    """Classify the intent of the text."""

    text: str = dspy.InputField()
    intent: str = dspy.OutputField()


def classifier(intents: Sequence[str]) -> dspy.Predict:
    one_of: Any = Literal
    return dspy.Predict(Classify.with_updated_fields("intent", type_=one_of[tuple(intents)]))
