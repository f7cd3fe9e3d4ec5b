"""Runs that are not for real: evaluating, compiling and replaying must not send mail or move money."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy


class ToolCall(NamedTuple):
    name: str
    args: Any


@dataclass
class Rehearsal:
    allow_effects: bool = False
    tool_calls: list[ToolCall] = field(default_factory=list)


@contextmanager
def rehearsal(allow_effects: bool = False) -> Iterator[Rehearsal]:
    """Within this block, a `once` or `approve` tool runs its stand-in.

    A tool that has none halts the run, unless `allow_effects` lets it act for real.
    """
    current = Rehearsal(allow_effects)
    with dspy.context(kit_rehearsal=current):
        yield current


def current_rehearsal() -> Rehearsal | None:
    return dspy.settings.get("kit_rehearsal")
