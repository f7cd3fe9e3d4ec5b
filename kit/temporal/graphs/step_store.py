"""The graph's own checkpointer, as the place where workers share the records of `once` tools and of running nodes."""

import functools
import threading
import uuid

from temporalio.exceptions import ApplicationError

from kit.runtime.checkpoints import Checkpointer
from kit.temporal.connection import process_name
from kit.temporal.graphs.saver import TemporalHistory


class StepStore:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._records = checkpointer, checkpointer.records

    @functools.cached_property
    def id(self) -> str:
        """Tells one database from another, such as SQLite files of the same name on two machines."""
        return self._records.claim("temporal:", "id", fresh := uuid.uuid4().hex) or fresh

    def saver(self, store_id: str | None, thread: str, task: str, lost: threading.Event) -> TemporalHistory:
        """The task's checkpoints so far. Of two attempts that are alive at once, only one can add to them."""
        if store_id != self.id:
            raise ApplicationError(
                f"The worker {process_name()} has another checkpointer than the one that this run began on, so it "
                'cannot tell which effects have happened. Give every worker one kit.checkpointer("postgresql://...").'
            )
        prefix = f"node:{task}:"

        def keep(number: int, entry: bytes) -> None:
            if lost.is_set() or self._records.claim(thread, f"{prefix}{number:08}", entry) is not None:
                raise ApplicationError("Another attempt has taken this step over.")

        return TemporalHistory([entry for _, entry in self._records.items(thread, prefix)], keep, self._records)

    def forget(self, thread: str) -> None:
        self._checkpointer.delete_thread(thread)
