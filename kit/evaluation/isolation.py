"""Keeping a row's checkpoints, store writes and node cache away from the user's."""

import functools
from typing import Any
from weakref import WeakSet

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from kit import context
from kit.evaluation.copies import snapshot
from kit.evaluation.overlay import OverlayStore, PrivateStore
from kit.private.langgraph.checkpoints import start_subgraphs_afresh
from kit.private.langgraph.graphs import substitute_persistence
from kit.private.langgraph.stores import redirect_store

_redirected: WeakSet[type] = WeakSet()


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

    def __init__(self, root: Pregel | None) -> None:
        self._root = root
        self._saver = InMemorySaver(serde=_ByReference())
        self._savers = {id(root and root.checkpointer): self._saver, id(self._saver): self._saver}
        self._stores: dict[int, OverlayStore] = {}
        _install()
        _redirect_stores(BaseStore)

    def substitute(self, graph: Pregel, checkpointer: Any, store: Any) -> tuple[Any, Any, None]:
        if graph is self._root:
            checkpointer = self._saver  # Even without one of its own, so that a pause can be answered.
        elif checkpointer is not None and not _is_throwaway(checkpointer):
            checkpointer = self._savers.setdefault(id(checkpointer), InMemorySaver(serde=_ByReference()))
        return checkpointer, None if store is None else self.overlay_of(store), None

    def overlay_of(self, store: BaseStore) -> OverlayStore:
        if isinstance(store, OverlayStore):
            return store
        return self._stores.get(id(store)) or self._stores.setdefault(id(store), OverlayStore(store))


@functools.cache
def _install() -> None:
    substitute_persistence(_substitute)
    start_subgraphs_afresh(_is_throwaway)


def _substitute(graph: Pregel, checkpointer: Any, store: Any, cache: Any) -> tuple[Any, Any, Any]:
    here = context.current()
    return here.sandbox.substitute(graph, checkpointer, store) if here.sandbox else (checkpointer, store, cache)


def _redirect_stores(kind: Any) -> None:
    """Also catch the stores that nodes reach through variables of their own."""
    for subclass in kind.__subclasses__():
        if subclass not in _redirected:
            _redirected.add(subclass)
            if not issubclass(subclass, OverlayStore | PrivateStore):
                redirect_store(subclass, _overlay_of)
        _redirect_stores(subclass)


def _overlay_of(store: BaseStore) -> OverlayStore | None:
    sandbox = context.current().sandbox
    return sandbox.overlay_of(store) if sandbox and not isinstance(store, PrivateStore) else None
