"""Where the local store lives."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

DEFAULT_FOLDER = "mlruns"
DATABASE, LOCK = "mlflow.db", "mlflow.lock"
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")


def sqlite_uri(directory: Path, name: str = DATABASE) -> str:
    # No more than a URI needs: MLflow 3.17 makes an empty folder of the quoted name.
    return "sqlite:///" + re.sub(r"[%?#]", lambda found: quote(found[0]), (directory / name).as_posix())


def folder_of(uri: str) -> Path | None:
    """The reverse, for a store that the kit keeps in a folder."""
    path = Path(unquote(uri.removeprefix("sqlite:///")))
    return path.parent if uri == sqlite_uri(path.parent) and path.is_absolute() else None


def default_experiment() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or Path.cwd().name or "kit"


def unsent_folder(directory: Path, uri: str) -> Path:
    """Where writes wait for the store at `uri`. Its password may change meanwhile, and the folder may move."""
    address = re.sub(r"//[^/]*@", "//", uri)
    return directory / "unsent" / ("local" if uri == sqlite_uri(directory) else re.sub(r"[^\w.-]+", "_", address)[:200])
