"""LangGraph's SQLite store on a file that is opened only when used, by any thread or process, sync or async."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from langgraph.store.base import BaseStore, Op, Result
from langgraph.store.sqlite import SqliteStore


class FileStore(BaseStore):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Without the lock, two first users would both run the store's migrations.
        with FileLock(f"{self.path}.lock"), SqliteStore.from_conn_string(str(self.path)) as store:
            store.conn.execute("PRAGMA secure_delete = ON")  # What is deleted leaves the file too.
            return store.batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))
