"""A store that reads from the user's and keeps every write to itself."""

import asyncio
import copy
import sys
from collections.abc import Iterable
from typing import Any

from langgraph.store.base import BaseStore, GetOp, Item, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from kit import context
from kit.evaluation.copies import own_copy


class PrivateStore(InMemoryStore):
    """Holds a row's writes, and so needs no overlay of its own."""


class OverlayStore(BaseStore):
    def __init__(self, base: BaseStore) -> None:
        self.base = base
        self.supports_ttl, self.ttl_config = base.supports_ttl, base.ttl_config
        self._own = PrivateStore(index=getattr(base, "index_config", None))
        self._copies: dict[tuple[tuple[str, ...], str], Any] = {}
        self._shadowed: set[tuple[tuple[str, ...], str]] = set()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return [self._apply(op) for op in ops]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def _apply(self, op: Op) -> Result:
        if isinstance(op, PutOp):
            self._shadowed.add((op.namespace, op.key))
            return self._own.batch([op])[0]
        if isinstance(op, GetOp):
            return self._own.batch([op])[0] if (op.namespace, op.key) in self._shadowed else self._read(op)
        if not self._shadowed:
            return self._read(op)
        wide: Any = op._replace(offset=0, limit=min(op.offset + op.limit + len(self._shadowed), sys.maxsize))
        own: Any = self._own.batch([wide])[0]
        merged: list[Any]
        if isinstance(op, ListNamespacesOp):
            merged = sorted({*own, *self._read(wide)})
        else:
            kept = [item for item in self._read(wide) if (item.namespace, item.key) not in self._shadowed]
            # Each store's own order for items that tie: in memory the oldest come first, in a database the newest.
            merged = kept + own if isinstance(self.base, InMemoryStore) else own[::-1] + kept
            merged.sort(key=lambda item: -(item.score or 0))
        return merged[op.offset : op.offset + op.limit]

    def _read(self, op: Op) -> Any:
        if isinstance(op, GetOp | SearchOp):
            op = op._replace(refresh_ttl=False)  # Refreshing an item's lifetime is a write.
        with context.using(sandbox=None):  # Or the store would be redirected back here.
            found: Any = self.base.batch([op])[0]
        if not found or isinstance(op, ListNamespacesOp):
            return found
        return [self._own_copy(item) for item in found] if isinstance(found, list) else self._own_copy(found)

    def _own_copy(self, item: Item) -> Item:
        """A store in memory hands out the very values that it holds, so the row's edits last, but only for the row."""
        item, key = copy.copy(item), (item.namespace, item.key)
        if not isinstance(self.base, InMemoryStore) or key not in self._copies:
            self._copies[key] = own_copy(item.value)
        item.value = self._copies[key]
        return item
