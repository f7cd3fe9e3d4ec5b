"""Asking a model for better instructions, and which model to ask."""

from collections.abc import Mapping, Sequence
from typing import Any

import dspy
from langchain_core.language_models import BaseChatModel

from kit import context
from kit.models.failures import classify
from kit.models.retries import with_retries
from kit.optimize.media import Media, uri_of

MOST_ATTACHMENTS = 20
SHORT = "Short: only what the runs show to be missing."
THOROUGH = "Thorough: spell out every rule, format and label."


class Reword(dspy.Signature):
    """Write better instructions for one step of a program, having read how it did on some examples.

    Keep what the current instructions require. State general rules, and do not quote the examples' answers.
    """

    current_instructions: str = dspy.InputField()
    step_fields: str = dspy.InputField()
    runs: str = dspy.InputField()
    style: str = dspy.InputField()
    new_instructions: str = dspy.OutputField()


def reword(lm: dspy.BaseLM, media: Sequence[Media], **fields: str) -> str:
    """New instructions. `media` are what the placeholders in `runs` stand for."""
    readable = {str(n): item for n, item in enumerate(media[:MOST_ATTACHMENTS], 1) if _is_readable(item)}
    with dspy.context(lm=lm), context.using(lm=lm):
        if readable:
            field = dspy.InputField(desc="The images, audio and files in the runs, by number.")
            try:
                return _ask(Reword.append("attachments", field, dict[str, Any]), fields | {"attachments": readable})
            except Exception as error:  # A model that reads only text can still learn from the feedback.
                if classify(error) == "outage":
                    raise
        return _ask(Reword, fields)


def is_hosted(lm: Any) -> bool:
    """Whether a provider or a server answers, rather than the local model or a test's script."""
    engine = getattr(lm, "engine", None)
    if isinstance(chat_model := getattr(engine, "model", None), BaseChatModel):
        return not type(chat_model).__module__.startswith(("kit.", "langchain_core."))
    return isinstance(engine, str)


def _ask(signature: type[dspy.Signature], inputs: Mapping[str, Any]) -> str:
    return str(with_retries(lambda: dspy.Predict(signature)(**inputs)).new_instructions or "").strip()


def _is_readable(item: Media) -> bool:
    return not uri_of(item).startswith("data:application/octet-stream")
