"""Loading a task, a graph or a metric from a user's Python file."""

import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from kit.errors import KitError
from kit.evaluation.task import Task
from kit.tracking.sources import import_root, module_name

_GRADERS = {"exact": "exact_match", "exact_match": "exact_match", "f1": "f1", "numeric": "numeric"}


def split_target(target: str) -> tuple[str, str | None]:
    named = re.fullmatch(r"(.+):(\w+)", target)
    return (named[1], named[2]) if named else (target, None)


def load_task(target: str) -> Task:
    """From `SCRIPT.py`, which defines `task`, or from `FILE.py:NAME`, which names a graph or a task."""
    path, name = split_target(target)
    module = _import(path)
    if name is None and not isinstance(getattr(module, "task", None), Task):
        raise KitError(f"{path} defines no task. Add `task = kit.Task(graph=...)`, or name its graph: {path}:graph")
    found = _attribute(module, path, name or "task")
    return found if isinstance(found, Task) else Task(graph=found)


def load_metric(spec: str) -> Any:
    """From `GRADER:FIELD`, `GRADER:FIELD=COLUMN` or `FILE.py:NAME`."""
    kind, _, fields = spec.partition(":")
    if (grader := _GRADERS.get(kind.lower().replace("-", "_"))) and fields:
        from kit.evaluation import graders

        return getattr(graders, grader)(*fields.split("=", 1))
    path, name = split_target(spec)
    if name is None or not path.endswith(".py"):
        raise KitError(f"{spec!r} is no metric. Use exact:FIELD, f1:FIELD, numeric:FIELD or FILE.py:NAME.")
    return _attribute(_import(path), path, name)


def _attribute(module: ModuleType, path: str, name: str) -> Any:
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if key[0] != "_" and not isinstance(value, ModuleType)]
        raise KitError(f"{path} has nothing named {name!r}. It defines: {', '.join(own) or 'nothing'}.")
    return getattr(module, name)


def _import(path: str) -> ModuleType:
    """Import the file under the name that its own project would use, so that relative and sibling imports work."""
    file = Path(path).resolve()
    if not file.is_file() or file.suffix != ".py":
        raise KitError(f"There is no Python file {path}. Check the path, or run `kit init` for examples.")
    root, name = import_root(file), module_name(file)
    # After the libraries' folders: a neighbour named random.py or mcp.py must not replace theirs.
    sys.path += [
        str(folder) for folder in dict.fromkeys((root, Path.cwd(), root.parent)) if str(folder) not in sys.path
    ]
    try:
        if _origin(name) == file:
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(f"kit_script_{file.stem}", file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except KitError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
        place = f"{path}, line {frames[-1].lineno}," if frames else path
        raise KitError(f"{place} failed on import: {type(error).__name__}: {error}. Mend it and run again.") from error
    return module


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
