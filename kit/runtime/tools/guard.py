"""Keeps LangChain's and DSPy's tools from running in a row unless they were declared. A `kit.tool` checks itself."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kit import context
from kit.models import hooks
from kit.private.dspy import tool_calls as dspy_tools
from kit.private.langchain import tools as langchain_tools
from kit.runtime.tools.declarations import (
    StandIn,
    UndeclaredTools,
    check_declarations,
    note_call,
    require_declared,
    stand_in_for,
)
from kit.runtime.tools.running import inside_call, running_call
from kit.runtime.tools.wrapper import Tool

__all__ = ["UndeclaredTools", "check_declarations", "install"]

_installing = threading.Lock()


def install() -> None:
    with _installing:  # No row may start while another's thread is half-way through.
        _install()


@cache
def _install() -> None:
    hooks.install()  # They carry the row into threads.
    langchain_tools.guard_tools(_Guard())
    dspy_tools.guard_tools(_Guard())


class _Guard:
    def watches(self, tool: Any) -> bool:
        return context.current().row is not None and not isinstance(getattr(tool, "__self__", tool), Tool)

    def is_real(self, name: str) -> bool:
        row = context.current().row
        return row is None or name in row.real_tools or (row.allow_effects and name not in row.stand_ins)

    @contextmanager
    def call(self, name: str, args: Any, parameters: Collection[str]) -> Iterator[StandIn | None]:
        row = context.current().row
        if row is None or running_call().name == name:  # The same call, one layer further in.
            yield None
            return
        require_declared(row, name)
        note_call(row, name, args)
        stand_in = stand_in_for(row, name, parameters)
        with inside_call(name=name):
            yield stand_in
