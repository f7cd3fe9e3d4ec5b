"""Importing a user's Python file, and finding the files of its project that it needs."""

import ast
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from kit.errors import KitError

# Begins the module name of a file whose own name is taken.
_RENAMED = "kit_script_"
_LIBRARIES = {"kit", "dspy", "langgraph", "langchain", "langchain_core", "__main__", *sys.stdlib_module_names}


def split_target(target: str) -> tuple[str, str | None]:
    """The path and the name in `FILE.py:NAME`."""
    named = re.fullmatch(r"(.+):(\w+)", target)
    return (named[1], named[2]) if named else (target, None)


def import_root(file: Path) -> Path:
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    # A folder with no __init__.py is still a package to a file that imports from it with a dot.
    depth = max((node.level for node in ast.walk(parse(file)) if isinstance(node, ast.ImportFrom)), default=0)
    return file.parents[min(max(depth, file.parents.index(root)), len(file.parents) - 1)]


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(import_root(file)).with_suffix("").parts)


def import_file(path: str | Path) -> ModuleType:
    """Import the file under the name that its own project would use, so that relative and sibling imports work."""
    file = Path(path).resolve()
    if not file.is_file() or file.suffix != ".py":
        raise KitError(f"There is no Python file {path}. Check the path, or run `kit init` for examples.")
    root, name = import_root(file), module_name(file)
    # After the libraries' folders: a neighbour named random.py or mcp.py must not replace theirs.
    folders = dict.fromkeys(map(str, (root, Path.cwd(), root.parent, Path.cwd() / "src")))
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        if _file_of(name) == file:
            return importlib.import_module(name)
        package, dot, stem = name.rpartition(".")
        spec = importlib.util.spec_from_file_location(f"{package}{dot}{_RENAMED}{stem}", file)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except KitError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
        place = f"{path}, line {frames[-1].lineno}," if frames else path
        if isinstance(error, SystemExit):
            mend = 'Put the code that runs it as a program under `if __name__ == "__main__":`.'
            raise KitError(f"{place} exits on import. {mend}") from None
        raise KitError(f"{place} failed on import: {type(error).__name__}: {error}. Mend it and run again.") from error
    return module


def defined_in(path: str | Path, name: str) -> Any:
    module = import_file(path)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if key[0] != "_" and not isinstance(value, ModuleType)]
        raise KitError(f"{path} has nothing named {name!r}. It defines: {', '.join(own) or 'nothing'}.")
    return getattr(module, name)


def project_files(script: Path, modules: Iterable[str] = ()) -> dict[str, Path]:
    """An imported script and the files that it imports, at any depth and even inside a function, by import path.

    Installed packages are left out, except those that hold one of `modules`.
    """
    names = {name for name in modules if _RENAMED not in name}
    own = {name.partition(".")[0] for name in names}
    package = module_name(script).rpartition(".")[0]
    found = {script.relative_to(import_root(script)).as_posix(): script}
    pending, seen = [*names, package, *_imported(script, package)], {""}
    while pending:
        if (name := pending.pop()) in seen or name.partition(".")[0] in _LIBRARIES:
            continue
        seen.add(name)
        pending.append(parent := name.rpartition(".")[0])
        file = _file_of(name)
        if file and file != script and (name.partition(".")[0] in own or not _is_installed(file)):
            is_package = file.stem == "__init__"
            found[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = file
            pending += _imported(file, name if is_package else parent)
    return found


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise KitError(f"{file}, line {error.lineno}, is not valid Python: {error.msg}.") from None
    except OSError as error:
        raise KitError(f"Cannot read {file}: {error.strerror}.") from None


def _imported(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _file_of(name: str) -> Path | None:
    """Found without importing anything, not even the module's parents."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A module that was made in memory.
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        folders = [str(Path(folder, part)) for folder in folders]
    return Path(spec.origin).resolve() if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
