"""Where the examples send their messages, in place of a mail server."""

from kit.evaluation.export import append_rows
from kit.runtime.tools import effect_key


def deliver(text: str) -> str:
    """A message that comes again under the same key is not added twice."""
    append_rows(".kit/outbox.jsonl", [{"key": effect_key(), "text": text}])
    return text
