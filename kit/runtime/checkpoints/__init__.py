"""Durable threads on LangGraph's own SQLite and Postgres savers."""

import os
import threading
from functools import cache
from pathlib import Path

from kit.errors import KitError, MissingExtra
from kit.runtime import resuming
from kit.runtime.checkpoints import runs
from kit.runtime.checkpoints.errors import ProgramChanged, StorageError, ThreadConflict, Unstorable
from kit.runtime.checkpoints.saver import Checkpointer, look_after_connections
from kit.runtime.checkpoints.serde import Serializer

__all__ = [
    "DEFAULT_PATH",
    "Checkpointer",
    "ProgramChanged",
    "StorageError",
    "ThreadConflict",
    "Unstorable",
    "checkpointer",
    "serializer",
]

DEFAULT_PATH = ".kit/threads.db"
_installing = threading.Lock()


def checkpointer(location: str | os.PathLike[str] = DEFAULT_PATH) -> Checkpointer:
    """A saver on a SQLite file or a `postgresql://` URL. Nothing is opened or created until its first use."""
    with _installing:
        _install()
    location = os.fspath(location)
    scheme, separator, _ = location.partition("://")
    if separator and scheme.lower() in ("postgres", "postgresql"):
        return _postgres(location)
    if separator or location.strip() in ("", ":memory:"):
        raise KitError(
            f"A checkpointer takes a file's path or a postgresql:// URL, not {scheme + separator!r}. "
            "For threads that need not last, use LangGraph's InMemorySaver."
        )
    from kit.runtime.checkpoints.sqlite import SqliteCheckpointer

    return SqliteCheckpointer(Path(location).expanduser().resolve())


def serializer() -> Serializer:
    """The kit's serializer, for use with another saver: `InMemorySaver(serde=serializer())`."""
    return Serializer()


def _postgres(url: str) -> Checkpointer:
    try:
        from kit.runtime.checkpoints.postgres import PostgresCheckpointer
    except ImportError as error:
        raise MissingExtra("postgres") from error
    return PostgresCheckpointer(url)


@cache
def _install() -> None:
    runs.install()
    resuming.install()
    look_after_connections()
