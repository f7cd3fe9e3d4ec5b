"""The code and libraries that a run was made with."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from kit.tracking.private import resolve_tags

_LIBRARIES = ("langgraph-dspy-kit", "dspy", "langgraph", "langchain-core", "mlflow")


def provenance() -> dict[str, str]:
    tags = resolve_tags() | _versions()
    # MLflow asks the repository of the running script, which for the `kit` command is not the user's project.
    tags = {name: value for name, value in tags.items() if not name.startswith("mlflow.source.git")}
    if commit := _git("rev-parse", "HEAD"):
        changed = _git("status", "--porcelain", "--untracked-files=no")
        tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(bool(changed)).lower()}
    return tags


@cache
def _versions() -> dict[str, str]:
    versions = {"version.python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):  # The kit may be run from its source.
            versions[f"version.{name}"] = version(name)
    return versions


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], capture_output=True, timeout=10, check=True)
    except OSError, subprocess.SubprocessError:
        return ""
    return done.stdout.decode(errors="replace").strip()
