"""Making a rerun free, and a repeated trial fresh."""

from contextlib import AbstractContextManager

from kit.models import scope


def replayable(trial: int = 0) -> AbstractContextManager[None]:
    """Cache LangChain chat calls beside DSPy's, by whole request. Each trial has its own replies from both."""
    return scope.narrowed(trial=trial)
