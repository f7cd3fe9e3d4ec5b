"""An atomic key-value table for each thread, beside its checkpoints."""

from typing import Any

from kit.runtime.checkpoints.database import Database

_ONE = "FROM kit_records WHERE thread_id = ? AND key = ?"


class Records:
    """A change is on disk when its call returns. `None` means absent, so it is no use as a value."""

    def __init__(self, saver: Database) -> None:
        self._saver = saver

    def get(self, thread_id: str, key: str) -> Any:
        rows = self._saver.query(f"SELECT type, value {_ONE}", str(thread_id), key)
        return self._saver.serde.loads_typed(rows[0]) if rows else None

    def items(self, thread_id: str, prefix: str = "") -> list[tuple[str, Any]]:
        select = "SELECT key, type, value FROM kit_records WHERE thread_id = ? AND substr(key, 1, ?) = ?"
        rows = self._saver.query(select, str(thread_id), len(prefix), prefix)
        return [(key, self._saver.serde.loads_typed((kind, value))) for key, kind, value in sorted(rows)]

    def claim(self, thread_id: str, key: str, value: Any) -> Any:
        """Store the value if the key is free and return None; otherwise return what the key holds."""
        stored = self._saver.serde.dumps_typed(value)
        insert = "INSERT INTO kit_records VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        with self._saver.transaction():
            return None if self._saver.execute(insert, str(thread_id), key, *stored) else self.get(thread_id, key)

    def delete(self, thread_id: str, key: str) -> None:
        self._saver.execute(f"DELETE {_ONE}", str(thread_id), key)

    def swap(self, thread_id: str, key: str, old: Any, new: Any) -> bool:
        """Replace the key's value if it still equals `old`."""
        serde = self._saver.serde
        update = "UPDATE kit_records SET type = ?, value = ? WHERE thread_id = ? AND key = ? AND value = ?"
        with self._saver.transaction():
            rows = self._saver.query(f"SELECT type, value {_ONE}", str(thread_id), key)
            if not rows or (rows[0] != serde.dumps_typed(old) and serde.loads_typed(rows[0]) != old):
                return False
            return bool(self._saver.execute(update, *serde.dumps_typed(new), str(thread_id), key, rows[0][1]))
