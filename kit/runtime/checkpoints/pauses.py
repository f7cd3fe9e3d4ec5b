"""Which stored pauses are still open. LangGraph keeps a pause on show until its outermost node finishes."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Interrupt

from kit.private.langgraph.checkpoints import ERROR_HANDLER_PATH, NULL_TASK_ID, pauses_in
from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.records import Records
from kit.runtime.records import ANSWERED

_STEP = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? AND channel = ?"


class Pauses:
    def __init__(self, saver: Database) -> None:
        self._saver, self._records = saver, Records(saver)

    def note(self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str) -> None:
        """Within a transaction, before a task's writes are stored."""
        saver, thread_id, written = self._saver, config["configurable"]["thread_id"], dict(writes)
        if RESUME in written and task_id != NULL_TASK_ID:
            for pause in self._stored(config, "task_id = ?", task_id):
                self._records.claim(thread_id, ANSWERED + pause.id, True)
        if INTERRUPT in written:
            for pause in pauses_in(written[INTERRUPT]):
                self._records.delete(thread_id, ANSWERED + pause.id)
            # A node that pauses has got past its earlier error, which would keep the thread listed as failed.
            forget_error = f"DELETE FROM {saver.writes_table} WHERE {_STEP} AND task_id = ?"
            saver.execute(forget_error, *_step(config), ERROR, task_id)

    def answered(self, thread_id: str) -> set[str]:
        """Pauses whose answer a node has taken. They must not be offered again: a second answer would be ignored."""
        return {key.removeprefix(ANSWERED) for key, _ in self._records.items(thread_id, ANSWERED)}

    def in_error_handlers(self, config: RunnableConfig) -> list[Interrupt]:
        """A graph's state leaves these out."""
        return self._stored(config, "task_path LIKE ?", ERROR_HANDLER_PATH)

    def _stored(self, config: RunnableConfig, condition: str, value: str) -> list[Interrupt]:
        saver = self._saver
        select = f"SELECT type, {saver.value_column} FROM {saver.writes_table} WHERE {_STEP} AND {condition}"
        rows = saver.query(select, *_step(config), INTERRUPT, value)
        return [pause for row in rows for pause in pauses_in(saver.serde.loads_typed(row))]


def _step(config: RunnableConfig) -> tuple[str, str, str]:
    place = config["configurable"]
    return place["thread_id"], place.get("checkpoint_ns", ""), place["checkpoint_id"]
