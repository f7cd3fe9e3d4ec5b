"""The patch of DSPy's callbacks that tracing needs."""

from functools import cache

import dspy
from dspy.utils import callback


@cache
def spare_adapters(kind: type[callback.BaseCallback]) -> None:
    """Keep adapters from calling callbacks of this kind. DSPy's dispatch alone costs as much as recording a span."""
    active = callback._get_active_callbacks

    def active_for(instance: object) -> list[callback.BaseCallback]:
        callbacks = active(instance)
        if callbacks and isinstance(instance, dspy.Adapter):
            return [each for each in callbacks if not isinstance(each, kind)]
        return callbacks

    callback._get_active_callbacks = active_for
