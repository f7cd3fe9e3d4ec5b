"""The moment when a graph or a subgraph has loaded its checkpoint, and has yet to take its input."""

import functools
from collections.abc import Callable
from typing import Any

from langgraph.pregel._loop import PregelLoop

from kit.private.patching import patch

_hooks: list[Callable[[PregelLoop], None]] = []


@functools.cache
def before_loop_starts(hook: Callable[[PregelLoop], None]) -> None:
    if not _hooks:
        patch(PregelLoop, "_first", takes=["input_keys", "updated_channels"])(_first)
    _hooks.append(hook)


def _first(original: Callable[..., Any], loop: PregelLoop, **options: Any) -> Any:
    for hook in _hooks:
        hook(loop)
    return original(loop, **options)
