"""What a caller and a worker must agree on: code, data, model and options."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.metadata import version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import dspy

from kit.bridge.program import GraphProgram
from kit.evaluation.rows import data_hash, digest
from kit.evaluation.scripts import split_target
from kit.evaluation.task import Task
from kit.temporal.payloads import VERSION
from kit.temporal.rows.models import fixed_settings

SPLITS = ("train", "val", "test")
_PACKAGES = ("langgraph-dspy-kit", "dspy", "langgraph", "langchain-core")
_LIBRARIES = {"kit", "dspy", "langgraph", "langchain", "langchain_core", "__main__", *sys.stdlib_module_names}

Manifest = dict[str, str]


def manifest(script: str, task: Task, program: GraphProgram, options: Mapping[str, Any]) -> Manifest:
    """A short text or hash for each thing that could change a row's score, under the name that an error gives it."""
    path, name = split_target(script)
    entries = {"the payload format": str(VERSION), "the task's name": name or "task"}
    entries |= {f"the version of {package}": version(package) for package in _PACKAGES}
    entries |= {f"the code in {file}": text for file, text in _code(Path(path).resolve(), task, program).items()}
    entries |= {f"the {split} rows": data_hash(rows) for split in SPLITS if (rows := task.split(split))}
    entries |= {f"the option {option}": digest(value) for option, value in options.items() if value is not None}
    return entries | {"the model": digest(fixed_settings(dspy.settings.lm))}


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
    """The script and each file of the project that it imports, at any depth and even inside a function."""
    homes = [inspect.getmodule(function) for function in (task.metric, *program.binding.functions.values())]
    names = {home.__name__ for home in homes if home and not home.__name__.startswith("kit_script_")}
    # The packages that hold the nodes and the metric are the project's, even when they are installed.
    own = {name.partition(".")[0] for name in names}
    root = next(folder for folder in script.parents if not (folder / "__init__.py").is_file())
    hashes = {script.name: _hash(script)}
    pending = [*names, *_imported(script, ".".join(script.parent.relative_to(root).parts))]
    seen: set[str] = set()
    while pending:
        if (name := pending.pop()) in seen or name.partition(".")[0] in _LIBRARIES:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0] or name)
        file = _file_of(name)
        if file and file != script and (name.partition(".")[0] in own or not _is_installed(file)):
            is_package = file.stem == "__init__"
            hashes[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = _hash(file)
            pending += _imported(file, name if is_package else name.rpartition(".")[0])
    return hashes


def _imported(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _file_of(name: str) -> Path | None:
    """Found without importing anything, not even the module's parents."""
    top, *parts = name.split(".")
    try:
        spec = find_spec(top)
    except ValueError:  # A module that was made in memory.
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        folders = [str(Path(folder, part)) for folder in folders]
    return Path(spec.origin).resolve() if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
