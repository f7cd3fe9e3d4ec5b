"""LangGraph's SQLite saver, opened lazily and safe between threads and processes."""

import errno
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from langgraph.checkpoint.sqlite import SqliteSaver

from kit.runtime.checkpoints import schema
from kit.runtime.checkpoints.errors import StorageError
from kit.runtime.checkpoints.presence import Presence
from kit.runtime.checkpoints.saver import Checkpointer
from kit.runtime.checkpoints.serde import Serializer

_LOCK_WAIT_SECONDS = 120
_INCREMENTAL_VACUUM = 2
_MENDS = {
    sqlite3.SQLITE_FULL: "The disk is full. Free some space and resume the thread; every finished step is kept.",
    sqlite3.SQLITE_IOERR: "The disk is full or failing. Mend that and resume the thread; every finished step is kept.",
    sqlite3.SQLITE_CORRUPT: "The file is corrupt, and was left as it is. Restore a backup, or try sqlite3's .recover.",
    sqlite3.SQLITE_NOTADB: "The file is corrupt or no SQLite database, and was left as it is. Choose another path.",
    sqlite3.SQLITE_BUSY: f"Another program has kept it locked for {_LOCK_WAIT_SECONDS} seconds. Close that program.",
}
# Closing any descriptor of a file drops every lock that the process has on it, so each file is opened once.
_files_mutex = threading.Lock()
_lock_files: WeakValueDictionary[Path, LockFile] = WeakValueDictionary()


class LockFile(Presence):
    """An empty file beside the database, with a byte range locked for each running thread."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._descriptor: int | None = None

    def _lock(self, operation: int, slot: int) -> None:
        if self._descriptor is None:
            self._descriptor = _open_private(self._path)
        fcntl.lockf(self._descriptor, operation, 1, slot)

    def _try_alone(self, slot: int) -> bool:
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, slot)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _share(self, slot: int) -> None:
        self._lock(fcntl.LOCK_SH, slot)

    def _unlock(self, slot: int) -> None:
        self._lock(fcntl.LOCK_UN, slot)

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor is not None:
            close(self._descriptor)


class SqliteCheckpointer(Checkpointer, SqliteSaver):
    writes_table = "writes"
    value_column = "value"
    checkpoint_tables = ("checkpoints", "writes")

    def __init__(self, path: Path) -> None:
        super().__init__(None, serde=Serializer())  # type: ignore[arg-type]
        self._start()
        self.path = path
        self.location = str(path)
        self._flushes = True
        with _files_mutex:
            self.presence = _lock_files.setdefault(path, LockFile(path.with_name(f"{path.name}-runs")))

    def _connect(self) -> sqlite3.Connection:
        with _files_mutex:
            if not self.path.exists():
                os.close(_open_private(self.path))
        try:
            with self._explained():
                self._connection = sqlite3.connect(
                    self.path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
                )
                self._flushes = True
                self._prepare()
        except BaseException:
            self.close()
            raise
        return self._connection

    def _prepare(self) -> None:
        if not schema.is_ready(self):
            if not self.has_table("kit_format"):
                with suppress(PermissionError):
                    self.path.chmod(0o600)
                self._create_stock_tables()
            schema.create(self, "BLOB")
        self.query("PRAGMA secure_delete = ON")  # Some builds of SQLite leave deleted text in the file.
        self.query("PRAGMA journal_size_limit = 4194304")  # Or one large write would set the log's size for good.

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def _create_stock_tables(self) -> None:
        # The switch to write-ahead logging reports a rival at once, ignoring the busy timeout.
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                self.conn.execute(f"PRAGMA auto_vacuum = {_INCREMENTAL_VACUUM}")
                return SqliteSaver(self.conn).setup()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            mend = _MENDS.get(code, "Check that the path is a thread database which you may write to.")
            raise StorageError(f"Cannot use {self.path}: {error}. {mend}") from error

    @contextmanager
    def transaction(self, *, write: bool = True, flush: bool = True) -> Iterator[None]:
        with self.lock, self._explained():
            connection = self.conn
            if connection.in_transaction:
                yield
                return
            if write and flush != self._flushes:
                connection.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._flushes = flush
            try:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield
                connection.commit()
            except BaseException:
                connection.rollback()
                raise

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        with self.transaction(write=transaction), closing(self.conn.cursor()) as cursor:
            yield cursor

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with self.lock, self._explained():
            return self.conn.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: Any) -> int:
        with self.lock, self._explained():
            return self.conn.execute(sql, parameters).rowcount

    def reclaim_space(self) -> None:
        with self.lock, self._explained():
            is_incremental = self.query("PRAGMA auto_vacuum") == [(_INCREMENTAL_VACUUM,)]
            self.conn.executescript("PRAGMA incremental_vacuum" if is_incremental else "VACUUM")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")

    def before_fork(self) -> None:
        super().before_fork()
        self.close()  # A child that inherited SQLite's bookkeeping would think it held the parent's locks.


def _open_private(path: Path) -> int:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StorageError(
            f"Cannot create {path}: {error.strerror}. Choose a writable place with free space."
        ) from error
