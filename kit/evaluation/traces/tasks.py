"""The traces of a task: its metric says which label to take from them, and its graph which traces are its own."""

from collections.abc import Mapping
from typing import Any

from kit.evaluation.graders.base import label_sources
from kit.evaluation.graph_run import input_keys
from kit.evaluation.traces.reading import Reading, read_traces


def read_for(task: Any, given: Mapping[str, Any]) -> Reading:
    """`task` is a `Task` or None. `given` are options of `examples_from_traces`, which replace its own."""
    if task is None:
        return read_traces(**given)
    own = task.from_traces if isinstance(task.from_traces, Mapping) else {}
    label = label_sources(task.metric) if task.metric else {}
    accepted = input_keys(getattr(task.graph, "source", task.graph))
    return read_traces(**{"label": label or "answer", "accepted": accepted, **own, **given})
