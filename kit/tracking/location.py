"""Where the local store lives."""

import os
from pathlib import Path
from urllib.parse import quote

DEFAULT_FOLDER = "mlruns"
DATABASE = "mlflow.db"


def sqlite_uri(directory: Path) -> str:
    return "sqlite:///" + quote((directory / DATABASE).as_posix(), safe="/: ")


def default_experiment() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or Path.cwd().name or "kit"
