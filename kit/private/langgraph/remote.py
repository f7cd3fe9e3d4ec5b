"""Where running a node in another process reaches into LangGraph."""

from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._config import DEFAULT_RECURSION_LIMIT, patch_configurable
from langgraph._internal._constants import CONFIG_KEY_NODE_ERROR, CONFIG_KEY_READ, CONFIG_KEY_RUNTIME
from langgraph._internal._runnable import RunnableCallable
from langgraph.errors import NodeError
from langgraph.graph import StateGraph

DEFAULT_MAX_STEPS = int(DEFAULT_RECURSION_LIMIT)
_READ_STATE = "__pregel_read_state"  # Set from LangGraph 1.2.25 on.


def async_only(coroutine: Callable[..., Any]) -> Runnable[Any, Any]:
    """A node or router that never asks for a thread, which a workflow does not have."""
    return RunnableCallable(None, coroutine, trace=False)


def without_node_defaults(builder: StateGraph[Any]) -> StateGraph[Any]:
    """For a copy of a builder that was compiled: the defaults are in its nodes, and would be applied again."""
    builder._node_defaults = type(builder._node_defaults)()
    return builder


def state_beside(node_input: Any, config: RunnableConfig) -> Any:
    """The graph's state if the node was sent bare tool calls, since `ToolNode` then reads it from the config."""
    last = node_input[-1] if isinstance(node_input, list) and node_input else None
    is_tool_call = isinstance(last, dict) and last.get("type") == "tool_call"
    if not is_tool_call:
        return None
    if read_state := config["configurable"].get(_READ_STATE):
        return read_state()
    read = config["configurable"][CONFIG_KEY_READ]
    return read(list(read.args[1]), True)


def handled_error(config: RunnableConfig) -> NodeError | None:
    return config["configurable"].get(CONFIG_KEY_NODE_ERROR)


def supply(config: RunnableConfig, state: Any, error: NodeError | None, attempt: int) -> RunnableConfig:
    """Give the running node what `state_beside` and `handled_error` read in the other process, and its attempt."""
    patch = {CONFIG_KEY_RUNTIME: config["configurable"][CONFIG_KEY_RUNTIME].patch_execution_info(node_attempt=attempt)}
    patch |= {} if state is None else {_READ_STATE: lambda: state}
    patched = patch_configurable(config, patch | ({CONFIG_KEY_NODE_ERROR: error} if error else {}))
    var_child_runnable_config.set(patched)
    return patched
