"""Batches inside a node: their threads get the run's context, and their calls an order that timing cannot change."""

from collections.abc import Sequence
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any

from kit.private.dspy.batches import Work

# When the batch began and the item's index, for each enclosing batch.
_lane: ContextVar[tuple[int, ...]] = ContextVar("kit_lane", default=())
_tickets = count()


def next_place() -> tuple[int, ...]:
    return (*_lane.get(), next(_tickets))


def in_lanes(function: Work, items: Sequence[Any]) -> Work:
    """`function` with the caller's context variables, LangGraph's config among them."""
    caller, began = copy_context(), next_place()
    positions = {id(item): index for index, item in enumerate(items)}

    def run(item: Any) -> Any:
        worker = copy_context()
        for variable, value in caller.items():
            if variable not in worker:
                variable.set(value)
        _lane.set((*began, positions.get(id(item), 0)))
        return function(item)

    return lambda item: copy_context().run(run, item)
