"""Keeping a row's checkpoints, store writes and node cache away from the user's."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore, Op, Result

from kit.bridge.journal import snapshot
from kit.bridge.overlay import OverlayStore
from kit.private.langgraph.checkpoints import start_subgraphs_afresh
from kit.private.langgraph.graphs import substitute_persistence


class _ByReference:
    """A serializer for checkpoints that never leave the process: it copies only containers, so any state will do."""

    def __init__(self) -> None:
        self._values: dict[bytes, Any] = {}

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        kept = [snapshot(obj)]
        self._values[key := b"%d" % id(kept)] = kept
        return "reference", key

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return snapshot(self._values[data[1]][0])


def _is_throwaway(saver: Any) -> bool:
    return isinstance(getattr(saver, "serde", None), _ByReference)


class Sandbox:
    """Throwaway stand-ins for every checkpointer and store that the graphs of one row would use."""

    def __init__(self, root: Pregel) -> None:
        self._root = root
        self._saver = InMemorySaver(serde=_ByReference())
        self._savers = {id(root.checkpointer): self._saver, id(self._saver): self._saver}
        self.stores: dict[int, OverlayStore] = {}

    def substitute(self, graph: Pregel, checkpointer: Any, store: Any) -> tuple[Any, Any, None]:
        if graph is self._root:
            checkpointer = self._saver  # Even without one of its own, so that a pause can be answered.
        elif checkpointer is not None and not _is_throwaway(checkpointer):
            checkpointer = self._savers.setdefault(id(checkpointer), InMemorySaver(serde=_ByReference()))
        if store is not None and not isinstance(store, OverlayStore):
            _redirect(store.__class__)
            store = self.stores.setdefault(id(store), OverlayStore(store))
        return checkpointer, store, None


_sandbox: ContextVar[Sandbox | None] = ContextVar("kit_sandbox", default=None)


@contextmanager
def sandboxed(root: Pregel) -> Iterator[Sandbox]:
    substitute_persistence(_substitute)
    start_subgraphs_afresh(_is_throwaway)
    token = _sandbox.set(sandbox := Sandbox(root))
    try:
        yield sandbox
    finally:
        _sandbox.reset(token)


def _substitute(graph: Pregel, checkpointer: Any, store: Any, cache: Any) -> tuple[Any, Any, Any]:
    sandbox = _sandbox.get()
    return sandbox.substitute(graph, checkpointer, store) if sandbox else (checkpointer, store, cache)


@functools.cache
def _redirect(kind: Any) -> None:
    """Also catch nodes that reach the graph's store through a variable of their own."""
    batch, abatch = kind.batch, kind.abatch

    def overlay_of(store: BaseStore) -> OverlayStore | None:
        return sandbox.stores.get(id(store)) if (sandbox := _sandbox.get()) else None

    def redirected(self: BaseStore, ops: Iterable[Op]) -> list[Result]:
        return overlay.batch(ops) if (overlay := overlay_of(self)) else batch(self, ops)

    async def aredirected(self: BaseStore, ops: Iterable[Op]) -> list[Result]:
        return await (overlay.abatch(ops) if (overlay := overlay_of(self)) else abatch(self, ops))

    kind.batch, kind.abatch = redirected, aredirected
