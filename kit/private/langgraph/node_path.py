"""Which node of a graph the calling code runs in.

A namespace reads `outer:task|inner:task`. A bare number in it marks a later call of a subgraph from one node, and
`:number` a call of a graph on a thread of its own. Inside a subgraph with `checkpointer=True`, the levels above have
lost their task ids.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config

_OWN = "langgraph_checkpoint_ns"
_CALLER = "__kit_caller"  # The underscores keep it out of checkpoints.
_calls = itertools.count()


def node_path(namespace: str) -> tuple[str, ...]:
    return tuple(name for level in namespace.split("|") if not level.isdigit() and (name := level.partition(":")[0]))


def node_name(namespace: str, levels_above: int = 0) -> str:
    """The node as `outer/inner`, below so many levels."""
    if "|" not in namespace and not levels_above:
        return namespace.partition(":")[0]
    return "/".join(node_path(namespace)[levels_above:])


def without_task_ids(namespace: str) -> str:
    return "|".join(node_path(namespace))


def namespace_in(metadata: Mapping[str, Any] | None) -> str:
    return metadata.get(_CALLER, "") + metadata.get(_OWN, "") if metadata else ""


def keep_caller(metadata: dict[str, Any]) -> None:
    """A graph that a node runs on a thread of its own starts its namespaces afresh. Put the node's before them."""
    if caller := namespace_in(metadata) or current_namespace():  # Early in 1.2, a graph's metadata hides the node's.
        metadata[_CALLER] = f"{caller}|:{next(_calls)}|"


def current_namespace() -> str:
    return namespace_in((var_child_runnable_config.get() or {}).get("metadata"))


def current_node() -> str:
    """The running node as `outer/inner`, or "" outside a graph."""
    return node_name(current_namespace())
