"""Copies that keep a run from changing what it was given, or what was recorded of it."""

import copy
from collections import defaultdict
from typing import Any

import dspy


def own_copy(value: Any) -> Any:
    """A deep copy, which shares only what cannot be copied, such as a lock or a connection."""
    try:
        return copy.deepcopy(value)
    except Exception:
        pass
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    try:
        twin = copy.copy(value)
        vars(twin).update(own_copy(dict(vars(value))) if twin is not value else {})
    except Exception:
        return value
    return twin


def snapshot(value: Any) -> Any:
    """Copy containers, since ReAct and many nodes go on to change the history that they passed in."""
    if isinstance(value, dspy.History):
        return value.model_copy(update={"messages": snapshot(value.messages)})
    if type(value) in (dict, defaultdict):
        copied = value.copy()
        copied.update((key, snapshot(item)) for key, item in value.items())
        return copied
    return [snapshot(item) for item in value] if type(value) is list else value
