"""Which node of a graph the calling code runs in."""

from langchain_core.runnables.config import var_child_runnable_config


def node_path(namespace: str) -> tuple[str, ...]:
    """The node names in a checkpoint namespace, which reads `outer:task|inner:task`."""
    # A bare number marks the second call of a subgraph from one node; it is not a node.
    return tuple(level.partition(":")[0] for level in namespace.split("|") if level and not level.isdigit())


def without_task_ids(namespace: str) -> str:
    """How a node's namespace reads from inside a subgraph with `checkpointer=True`: `outer|inner`."""
    return "|".join(node_path(namespace))


def current_namespace() -> str:
    config = var_child_runnable_config.get() or {}
    return config.get("metadata", {}).get("langgraph_checkpoint_ns", "")


def current_node() -> str:
    """The running node as `outer/inner`, or "" outside a graph."""
    return "/".join(node_path(current_namespace()))
