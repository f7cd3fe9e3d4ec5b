"""The local store: a SQLite database in a folder, with the artifacts beside it."""

import sqlite3
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from sqlalchemy.exc import SQLAlchemyError

from kit.errors import KitError
from kit.tracking.environment import environment_defaults, only_warnings
from kit.tracking.location import DATABASE, LOCK, sqlite_uri

LAST_PATH = "last-path.txt"
# MLflow stores absolute paths, and has no call that changes one.
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("trace_tags", "value"),
]


def open_folder(directory: Path) -> str:
    """The URI of the store in `directory`, which is made if need be."""
    uri = sqlite_uri(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # With no pool, a forked process inherits no open connection, which SQLite forbids.
        unpooled = environment_defaults({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"})
        with FileLock(directory / LOCK), unpooled, only_warnings("mlflow.store.db.utils"):
            if not (directory / DATABASE).exists():
                _create(directory)
            _follow_move(directory, MlflowClient(uri))
    except (OSError, sqlite3.Error, SQLAlchemyError, MlflowException) as error:
        raise KitError(
            f"Cannot keep runs in {directory}: {getattr(error, 'strerror', None) or getattr(error, 'orig', error)}. "
            "Work in a folder that you can write to, give kit.track() one, or set MLFLOW_TRACKING_URI."
        ) from error
    return uri


def _create(directory: Path) -> None:
    """In memory first, which saves a disk sync for each of MLflow's migrations and leaves no half-made store."""
    name, draft = f"file:{uuid.uuid4().hex}?mode=memory&cache=shared", directory / "mlflow.new"
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(name, uri=True)) as memory, closing(sqlite3.connect(draft)) as file:
        MlflowClient(f"sqlite:///{name}&uri=true")
        memory.backup(file)
        file.execute("PRAGMA journal_mode = WAL")
    draft.replace(directory / DATABASE)


def _follow_move(directory: Path, client: MlflowClient) -> None:
    """Point the store at its artifacts, if the folder has been moved or copied since it was last opened."""
    note = directory / LAST_PATH
    if note.exists():
        last = Path(note.read_text(encoding="utf-8"))
        if last == directory:
            return
    else:
        default = urlsplit(client.get_experiment("0").artifact_location)
        last = Path(url2pathname(default.path)).parent if default.scheme in ("", "file") else directory
    with closing(sqlite3.connect(directory / DATABASE, timeout=60)) as database, database:
        for old, new in ((last.as_posix(), directory.as_posix()), (last.as_uri(), directory.as_uri())):
            for table, column in _PATH_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": f"{old}/", "new": f"{new}/"},
                )
    note.write_text(str(directory), encoding="utf-8")
