"""Noticing that an agent goes round in circles."""

from collections.abc import Sequence
from typing import Any

import dspy

from kit.errors import KitError
from kit.runtime.steps import steps_of

LONGEST_CYCLE = 8


def stuck(history: Sequence[Any] | dspy.History, *, repeats: int = 3) -> bool:
    """Whether the history ends with the same actions and the same results, `repeats` times in a row.

    That may be one step or a cycle of up to eight. A poll whose result changes is progress. Use it in an edge.
    """
    if repeats < 2:
        raise KitError("`repeats` counts the first time too, so it must be at least 2.")
    steps = steps_of(history)[-LONGEST_CYCLE * repeats :]
    return any(steps[-size * repeats :] == steps[-size:] * repeats for size in range(1, len(steps) // repeats + 1))
