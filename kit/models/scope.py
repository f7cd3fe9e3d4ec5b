"""The meters, budgets and trial that apply to the calling code.

They live in a context variable of their own, because `dspy.context` freezes every DSPy setting at entry and would hide
a `dspy.configure` made inside a `with Budget()` block. Threads that carry no context inherit from their starter.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.models.budget import Budget
    from kit.models.meter import Meter


@dataclass
class Scope:
    meters: tuple[Meter, ...] = ()
    budgets: tuple[Budget, ...] = ()
    trial: int | None = None  # None outside `replayable`
    outer: Scope | None = None
    ended: bool = False


_NOTHING = Scope()
_scope: ContextVar[Scope | None] = ContextVar("kit_model_scope", default=None)


def current() -> Scope:
    if scope := _scope.get():
        return scope
    inherited = vars(threading.current_thread())
    if scope := inherited.get("kit_job_scope"):
        return scope
    # A thread may outlive the block that started it and go on to unrelated work.
    scope = inherited.get("kit_starter_scope")
    while scope and scope.ended:
        scope = scope.outer
    return scope or _NOTHING


def enter(**changes: Any) -> None:
    from kit.models.hooks import install

    install()
    outer = current()
    _scope.set(replace(outer, outer=outer, ended=False, **changes))


def leave() -> None:
    scope = current()
    scope.ended = True
    _scope.set(scope.outer)


@contextmanager
def narrowed(**changes: Any) -> Iterator[None]:
    enter(**changes)
    try:
        yield
    finally:
        leave()


def bequeath(thread: threading.Thread) -> None:
    """Put a thread that is about to start under the caller's scope, for as long as that scope lasts."""
    vars(thread)["kit_starter_scope"] = current()


@contextmanager
def job_of(scope: Scope) -> Iterator[None]:
    """Run a pool's job under the scope of whoever submitted it, not of whoever started the pool's thread."""
    inherited = vars(threading.current_thread())
    inherited["kit_job_scope"] = scope
    token = _scope.set(None)
    try:
        yield
    finally:
        _scope.reset(token)
        inherited["kit_job_scope"] = None
