"""Where the local store lives."""

from pathlib import Path
from urllib.parse import quote

DATABASE = "mlflow.db"


def sqlite_uri(directory: Path) -> str:
    return "sqlite:///" + quote((directory / DATABASE).as_posix(), safe="/: ")
