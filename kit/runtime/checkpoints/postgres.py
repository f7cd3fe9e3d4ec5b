"""LangGraph's Postgres saver, connected lazily and again after the server restarts."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.conninfo import conninfo_to_dict

from kit.errors import KitError
from kit.runtime.checkpoints import schema
from kit.runtime.checkpoints.encoding import Boxed
from kit.runtime.checkpoints.errors import StorageError
from kit.runtime.checkpoints.presence import Presence, slot_of
from kit.runtime.checkpoints.saver import Checkpointer
from kit.runtime.checkpoints.serde import Serializer

_SETUP_LOCK = -0x6B6974
_HELD_SLOTS = """SELECT ((classid::bigint << 32) | objid::bigint) # hashtext(current_schema()) FROM pg_locks
    WHERE locktype = 'advisory' AND mode = 'ShareLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class AdvisoryLocks(Presence):
    """A session lock for each running thread, which the server drops when the connection goes."""

    def __init__(self, saver: PostgresCheckpointer) -> None:
        self._saver = saver
        super().__init__()

    def forget(self) -> None:
        super().forget()
        self._mutex = self._saver.lock  # One lock for both, so that they cannot be taken in opposite orders.
        self._alone: set[int] = set()

    def running(self, thread_ids: list[str]) -> list[str]:
        held = {slot for (slot,) in self._saver.query(_HELD_SLOTS)}
        return [thread_id for thread_id in thread_ids if slot_of(thread_id) in held]

    def _call(self, function: str, slot: int) -> Any:
        # Advisory locks span the database, and two schemas may each have a thread of this name.
        return self._saver.query(f"SELECT {function}(?::bigint # hashtext(current_schema()))", slot)[0][0]

    def _try_alone(self, slot: int) -> bool:
        if self._call("pg_try_advisory_lock", slot):
            self._alone.add(slot)
        return slot in self._alone

    def _share(self, slot: int) -> None:
        self._call("pg_advisory_lock_shared", slot)
        if slot in self._alone:
            self._unlock(slot)

    def _unlock(self, slot: int) -> None:
        function = "pg_advisory_unlock" if slot in self._alone else "pg_advisory_unlock_shared"
        self._alone.discard(slot)
        with suppress(StorageError):  # A lost connection took its locks with it.
            self._call(function, slot)


class PostgresCheckpointer(Checkpointer, PostgresSaver):
    writes_table = "checkpoint_writes"
    value_column = "blob"
    checkpoint_tables = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")

    def __init__(self, url: str) -> None:
        super().__init__(None, serde=Serializer())  # type: ignore[arg-type]
        self._start()
        try:
            self._settings: dict[str, Any] = {"connect_timeout": 10, **conninfo_to_dict(url)}
        except psycopg.Error:
            # The driver's message may quote the password.
            raise KitError("The Postgres URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/NAME.") from None
        host, port, name = (self._settings.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"postgresql://{host}{port and ':'}{port}/{name}"
        self.presence = AdvisoryLocks(self)
        self._in_transaction = False

    def _connect(self) -> Any:
        try:
            with self._explained():
                self._connection = psycopg.connect(**self._settings, autocommit=True)
                self._prepare()
        except BaseException:
            self.close()
            raise
        return self._connection

    def _prepare(self) -> None:
        schema.is_ready(self)  # A newer format is refused before the stock migrations touch it.
        # Polled: a session that waited in the server would deadlock with the migrations' concurrent index builds.
        while not self.query("SELECT pg_try_advisory_lock(?)", _SETUP_LOCK)[0][0]:
            time.sleep(0.05)
        PostgresSaver(self.conn).setup()
        schema.create(self, "BYTEA")
        self.query("SELECT pg_advisory_unlock(?)", _SETUP_LOCK)

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?", name))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self._connection and self._connection.closed and not self._in_transaction:
                self.close()
            reason = str(error).strip().partition("\n")[0]
            raise StorageError(
                f"Cannot use {self.location}: {reason}. Check the server and the URL, then resume the thread; "
                "every finished step is kept."
            ) from error

    def _send(self, sql: str, parameters: Any = None) -> Any:
        """Outside a transaction, a connection that was lost while idle is replaced."""
        with self.lock, self._explained():
            connection = self.conn
            try:
                return connection.execute(sql, parameters)
            except psycopg.OperationalError:
                if self._in_transaction or not connection.closed:
                    raise
            self.close()
            return self.conn.execute(sql, parameters)

    @contextmanager
    def transaction(self, *, write: bool = True, flush: bool = True) -> Iterator[None]:
        with self.lock, self._explained():
            if self._in_transaction:
                yield
                return
            self._send("BEGIN" if write else "BEGIN ISOLATION LEVEL REPEATABLE READ")
            self._in_transaction = True
            try:
                yield
                self._send("COMMIT")
            except BaseException:
                with suppress(psycopg.Error):
                    self.conn.execute("ROLLBACK")
                raise
            finally:
                self._in_transaction = False

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        return self._send(sql.replace("?", "%s"), parameters).fetchall()

    def execute(self, sql: str, *parameters: Any) -> int:
        return self._send(sql.replace("?", "%s"), parameters).rowcount

    def _store(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, versions: Any) -> RunnableConfig:
        boxed = {name: Boxed(value) for name, value in checkpoint["channel_values"].items() if _json_would_alter(value)}
        versions = versions | {name: checkpoint["channel_versions"][name] for name in boxed}
        checkpoint = {**checkpoint, "channel_values": checkpoint["channel_values"] | boxed}
        return super()._store(config, checkpoint, metadata, versions)

    def reclaim_space(self) -> None:
        """The server's autovacuum does this."""

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child and self._connection:
            if not self._connection.closed:
                os.close(self._connection.fileno())  # Silently: a goodbye would end the parent's session.
            self._connection = None


def _json_would_alter(value: Any) -> bool:
    """The stock saver keeps scalars in JSONB, which has no NaN, NUL or enum, and reads 1e20 back as an integer."""
    if type(value) is str:
        return "\0" in value or (not value.isascii() and value.encode(errors="ignore").decode() != value)
    return isinstance(value, str | int | float) and type(value) not in (int, bool)
