"""Looking inside a compiled graph, and choosing what it persists to."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_TASK_ID
from langgraph._internal._runnable import RunnableCallable
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.config import get_stream_writer
from langgraph.pregel import Pregel
from langgraph.pregel._messages import StreamMessagesHandler

from kit.private.patching import patch

Substitute = Callable[[Pregel, Any, Any, Any], tuple[Any, Any, Any]]


def substitute_persistence(substitute: Substitute) -> None:
    """Let `substitute(graph, checkpointer, store, cache)` choose what any graph uses as it starts."""

    @patch(Pregel, "_defaults", takes=["config", "durability"])
    def defaults(original: Any, graph: Pregel, config: RunnableConfig, **options: Any) -> Any:
        *before, checkpointer, store, cache, durability = original(graph, config, **options)
        return (*before, *substitute(graph, checkpointer, store, cache), durability)

    def on_substitute(original: Any, graph: Pregel, *args: Any, **options: Any) -> Any:
        own = graph.checkpointer
        if isinstance(own, BaseCheckpointSaver) and (saver := substitute(graph, own, None, None)[0]) is not own:
            graph = copy.copy(graph)
            graph.checkpointer = saver
        return original(graph, *args, **options)

    for name in ("get_state", "get_state_history", "bulk_update_state"):  # These start no run.
        patch(Pregel, name, takes=["config"])(on_substitute)
        patch(Pregel, f"a{name}", takes=["config"])(on_substitute)


def before_root_runs(edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit(metadata)` see each run that is no subgraph's part in a larger one, before its nodes inherit it."""

    @patch(Pregel, "_defaults", takes=["config"])
    def defaults(original: Any, graph: Pregel, config: RunnableConfig, **options: Any) -> Any:
        if CONFIG_KEY_TASK_ID not in config["configurable"]:
            edit(config["metadata"])
        return original(graph, config, **options)


def is_task_run(name: str | None, metadata: dict[str, Any]) -> bool:
    """Whether a run has the name of the `@task` that it is in. Unlike a node's run, it has no tag."""
    return metadata.get("langgraph_path", (None,))[-1] is True and name == metadata["langgraph_node"]


def walk_nodes(graph: Pregel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each node under its path, those of the subgraphs that LangGraph can see included."""
    for name, node in graph.nodes.items():
        yield prefix + name, node
        for subgraph in node.subgraphs:
            if isinstance(subgraph, Pregel):
                yield from walk_nodes(subgraph, f"{prefix}{name}/")


def function_of(node: Any) -> Any:
    """What the user gave to `add_node`."""
    return getattr(node.bound, "func", None) or getattr(node.bound, "afunc", None) or node.bound


def needs_event_loop(graph: Pregel) -> bool:
    """Whether a node, a router or a tool can only run under `ainvoke`."""
    nodes = [node for _, node in walk_nodes(graph)]
    graphs = [graph, *(subgraph for node in nodes for subgraph in node.subgraphs)]
    branches = [group for each in graphs if hasattr(each, "builder") for group in each.builder.branches.values()]
    steps = [node.bound for node in nodes] + [branch.path for group in branches for branch in group.values()]
    tools = [tool for node in nodes for tool in getattr(node.bound, "tools_by_name", {}).values()]
    only_async = any(getattr(tool, "coroutine", None) and not getattr(tool, "func", None) for tool in tools)
    only_async |= any(getattr(step, "afunc", None) and not getattr(step, "func", None) for step in steps)
    return only_async or any(node.timeout for node in nodes)


def sync_and_async(function: Callable[..., Any], coroutine: Callable[..., Any], name: str) -> Runnable[Any, Any]:
    """A node with both forms. `RunnableLambda` would do, but it reads the function's source on every call."""
    return RunnableCallable(function, coroutine, name=name, trace=False)


def custom_stream_writer() -> Callable[[Any], None] | None:
    """The run's stream writer, or None when nobody reads `stream_mode="custom"`."""
    try:
        writer = get_stream_writer()
    except RuntimeError, KeyError:
        return None
    # The writer that LangGraph hands out for no reader is an empty function, which closes over no queue.
    return writer if getattr(writer, "__closure__", True) else None


def message_streamers(config: RunnableConfig) -> list[Any]:
    """The callback handlers behind `stream_mode="messages"`, if anybody reads that."""
    handlers = getattr(config.get("callbacks"), "handlers", ())
    return [handler for handler in handlers if isinstance(handler, StreamMessagesHandler)]


def state_keys(config: RunnableConfig) -> set[str] | None:
    """The keys that the running node can write, or None where any key will do."""
    read = config.get("configurable", {}).get("__pregel_read")
    channels = read.args[1] if read else {"__root__"}
    return None if "__root__" in channels or "__end__" in channels else set(channels)
