"""Loading a task, a graph or a metric from a user's Python file."""

from typing import Any

from kit.errors import KitError
from kit.evaluation.task import Task
from kit.sources import defined_in, import_file, split_target

_GRADERS = {"exact": "exact_match", "exact_match": "exact_match", "f1": "f1", "numeric": "numeric"}


def load_task(target: str) -> Task:
    """From `SCRIPT.py`, which defines `task`, or from `FILE.py:NAME`, which names a graph or a task."""
    path, name = split_target(target)
    found = defined_in(path, name) if name else getattr(import_file(path), "task", None)
    if isinstance(found, Task):
        return found
    if name is None:
        raise KitError(f"{path} defines no task. Add `task = kit.Task(graph=...)`, or name its graph: {path}:graph")
    return Task(graph=found)


def load_user(spec: str) -> Any:
    """From a column's name, `simulated` with an optional `:MODEL`, or `FILE.py:NAME`."""
    from kit.evaluation.conversations.users import simulated_user
    from kit.evaluation.metric import default_judge

    kind, _, model = spec.partition(":")
    if kind == "simulated":
        if not (lm := model or default_judge()):
            raise KitError("The task has no model that could play the user. Name one: --user simulated:MODEL.")
        return simulated_user(lm)
    path, name = split_target(spec)
    return defined_in(path, name) if name and path.endswith(".py") else spec


def load_metric(spec: str) -> Any:
    """From `GRADER:FIELD[=COLUMN]`, `tool_calls:COLUMN[,ARGS_COLUMN]` or `FILE.py:NAME`."""
    from kit.evaluation import graders

    kind, _, fields = spec.partition(":")
    kind = kind.lower().replace("-", "_")
    if kind == "tool_calls" and fields:
        calls, _, args = fields.partition(",")
        return graders.tool_calls(calls, args=args or None)
    if (grader := _GRADERS.get(kind)) and fields:
        return getattr(graders, grader)(*fields.split("=", 1))
    path, name = split_target(spec)
    if name is None or not path.endswith(".py"):
        forms = "exact:FIELD, f1:FIELD, numeric:FIELD, tool_calls:COLUMN or FILE.py:NAME"
        raise KitError(f"{spec!r} is no metric. Use {forms}.")
    return defined_in(path, name)
