"""Rows and graphs on Temporal. Everything but `timer` needs the extra `temporal`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kit.errors import MissingExtra

if TYPE_CHECKING:
    from kit.temporal.connection import connect as connect
    from kit.temporal.graphs.durable import DurableGraph as DurableGraph
    from kit.temporal.rows.fleet import Fleet as Fleet
    from kit.temporal.serving import serve as serve
    from kit.temporal.timers import timer as timer

_HOMES = {
    "DurableGraph": "graphs.durable",
    "Fleet": "rows.fleet",
    "connect": "connection",
    "serve": "serving",
    "timer": "timers",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kit.temporal' has no attribute {name!r}")
        if name != "timer" and not (find_spec("temporalio") and find_spec("temporalio.langgraph")):
            raise MissingExtra("temporal")
        return getattr(import_module(f"kit.temporal.{_HOMES[name]}"), name)
