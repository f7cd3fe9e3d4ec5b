"""Finding the class that a stored value names, without importing on a file's say-so."""

import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from weakref import WeakValueDictionary

from kit.runtime.checkpoints.errors import StorageError

_TRUSTED_PACKAGES = {"dspy", "kit", "langchain", "langchain_core", "langgraph"}
_SCRIPTS = {"__main__", "__mp_main__"}
_written: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()


def name_of(cls: type) -> tuple[str, str]:
    name = (cls.__module__, cls.__qualname__)
    if "<locals>" in cls.__qualname__:
        _written[name] = cls
    return name


def find_class(module: str, name: str) -> type:
    if module not in sys.modules and module.partition(".")[0] in _TRUSTED_PACKAGES and "__main__" not in module:
        try:
            import_module(module)
        except ImportError as error:
            raise StorageError(f"The thread holds a {module}.{name}, which this version of it lacks.") from error
    found = _written.get((module, name)) or _look_in(sys.modules.get(module), name) or _under_another_name(module, name)
    if found is None:
        raise StorageError(
            f"The thread holds a {module}.{name}, and this process has no such class. Define it at the top level of "
            f"{module} and import that module before reading the thread; stored data never triggers an import."
        )
    return found


def _look_in(module: ModuleType | None, name: str) -> type | None:
    found = reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), module)
    return found if isinstance(found, type) else None


def _under_another_name(module: str, name: str) -> type | None:
    """One file is `__main__` when it is run and has its own name when it is imported."""
    if module in _SCRIPTS:
        homes = [home for home in list(sys.modules.values()) if is_application(home)]
    else:
        script = sys.modules["__main__"]
        homes = [script] if Path(vars(script).get("__file__") or "").stem == module.rpartition(".")[2] else []
    found = {cls for home in homes if (cls := _look_in(home, name)) and cls.__module__ == home.__name__}
    return found.pop() if len(found) == 1 else None


def is_application(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and "site-packages" not in file and not file.startswith(f"{sys.base_prefix}/lib")
