"""Making a rerun free, and a repeated trial fresh."""

from contextlib import AbstractContextManager

from kit import context
from kit.models.hooks import install


def replayable(trial: int = 0) -> AbstractContextManager[object]:
    """Cache LangChain chat calls beside DSPy's, by whole request. Each trial has its own replies from both."""
    install()
    return context.using(trial=trial)
