"""What the kit's tables need of a database, beside a stock saver's methods."""

import builtins
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from kit.runtime.checkpoints.presence import Presence


class Database(BaseCheckpointSaver[str], ABC):
    location: str
    presence: Presence
    writes_table: str
    value_column: str
    checkpoint_tables: tuple[str, ...]

    @abstractmethod
    def transaction(self, *, write: bool = True, flush: bool = True) -> AbstractContextManager[None]:
        """All or nothing; an inner one joins the outer. With `flush`, a commit survives a power cut."""

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> builtins.list[Any]: ...

    @abstractmethod
    def execute(self, sql: str, *parameters: Any) -> int:
        """Run a statement and return how many rows it changed."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def reclaim_space(self) -> None: ...
