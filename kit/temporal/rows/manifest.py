"""What a caller and a worker must agree on: code, data, model and options."""

import hashlib
import inspect
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kit.evaluation.program import GraphProgram
from kit.evaluation.rows import data_hash
from kit.evaluation.runner import task_lm
from kit.evaluation.task import SPLITS, Task
from kit.sources import project_files, split_target
from kit.temporal.payloads import VERSION
from kit.temporal.rows.models import fixed_settings
from kit.values import digest

_PACKAGES = ("langgraph-dspy-kit", "dspy", "langgraph", "langchain-core")

Manifest = dict[str, str]


def manifest(script: str, task: Task, program: GraphProgram, options: Mapping[str, Any]) -> Manifest:
    """A short text or hash for each thing that could change a row's score, under the name that an error gives it."""
    path, name = split_target(script)
    entries = {"the payload format": str(VERSION), "the task's name": name or "task"}
    entries |= {f"the version of {package}": version(package) for package in _PACKAGES}
    entries |= {f"the code in {file}": text for file, text in _code(Path(path).resolve(), task, program).items()}
    entries |= {f"the {split} rows": data_hash(rows) for split in SPLITS if (rows := task.split(split))}
    entries |= {f"the option {option}": digest(value) for option, value in options.items() if value is not None}
    return entries | {"the model": digest(fixed_settings(task_lm()))}


def differences(ours: Manifest, theirs: Manifest) -> str:
    names = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def lobby_queue(script: str) -> str:
    """Every worker for a script of this name shows up here, whatever its code."""
    return f"kit-rows-{Path(split_target(script)[0]).stem}"


def row_queue(script: str, entries: Manifest) -> str:
    """Only workers that agree on everything poll this queue, so no other can ever be given a row."""
    return f"{lobby_queue(script)}-{digest(entries)}"


def _code(script: Path, task: Task, program: GraphProgram) -> dict[str, str]:
    # The packages that hold the nodes and the metric are the project's, even when they are installed.
    homes = [inspect.getmodule(function) for function in (task.metric, *program.catalog.functions.values())]
    files = project_files(script, (home.__name__ for home in homes if home))
    return {name: _hash(file) for name, file in files.items()}


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
