"""What the checkpointer needs of LangGraph beyond its public names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINT_MAP,
    CONFIG_KEY_DURABILITY,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_TASK_ID,
    ERROR_SOURCE_NODE,
    NULL_TASK_ID,
)
from langgraph._internal._typing import MISSING
from langgraph.channels.base import BaseChannel
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES as SAFE_TYPES
from langgraph.checkpoint.serde.jsonplus import _msgpack_default as stock_encoding
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.constants import START
from langgraph.graph.message import _messages_delta_reducer as stock_message_reducer
from langgraph.pregel import Pregel
from langgraph.pregel._loop import PregelLoop
from langgraph.types import Interrupt

from kit.private.langgraph.loop_start import before_loop_starts
from kit.private.patching import patch

__all__ = ["NULL_TASK_ID", "SAFE_TYPES", "DeltaSnapshot", "stock_encoding", "stock_message_reducer"]

# How the stored path of a task shows that a node called it (a `@task`), or that it is an error handler.
CALLED_TASK_PREFIX = "~__pregel_push, ~"
ERROR_HANDLER_PATH = "%, node_error_handler, %"
_CONTROL_WRITES = (ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME)
# Before 1.2.15, LangGraph's delta channels lose or repeat writes on forks and edits, and give text no lasting id.
DELTAS_ARE_SOUND = hasattr(PregelLoop, "_loaded_latest")


@functools.cache
def start_subgraphs_afresh(applies: Callable[[Any], bool]) -> None:
    """For savers that it applies to, a resume gives a subgraph that remembers (`checkpointer=True`) its new input.

    LangGraph takes that subgraph's last checkpoint for the call under way, even one that ended an earlier call.
    """

    def forget_earlier_call(loop: PregelLoop) -> None:
        settings = loop.config["configurable"]
        if loop.is_nested and settings.get(CONFIG_KEY_RESUMING) and applies(loop.checkpointer):
            enclosing = settings.get(CONFIG_KEY_CHECKPOINT_MAP, {})
            is_pinned = settings.get("checkpoint_id") or settings.get("checkpoint_ns") in enclosing
            is_this_call = enclosing.items() <= loop.checkpoint_metadata.get("parents", {}).items()
            if not (is_pinned or is_this_call or has_next_step(loop.checkpoint)):
                settings[CONFIG_KEY_RESUMING] = False
            if not is_pinned:  # LangGraph 1.2.0 takes any subgraph for a replay, and runs its finished nodes again.
                loop.is_replaying = False

    before_loop_starts(forget_earlier_call)


def outermost_config(graph: Pregel, config: RunnableConfig | None) -> RunnableConfig | None:
    """The config that a call will run under, or None when it is a subgraph's part in a larger run."""
    merged = ensure_config(graph.config, config)
    return None if CONFIG_KEY_TASK_ID in merged["configurable"] else merged


def saver_of(graph: Pregel, config: RunnableConfig) -> Any:
    """The saver that a run will really use: in an evaluation, a throwaway one stands in for the graph's own."""
    unset: dict[str, Any] = dict.fromkeys(("output_keys", "interrupt_before", "interrupt_after"))
    return graph._defaults(ensure_config(config), stream_mode=(), print_mode=(), **unset)[4]


def pending_pauses(writes: Sequence[tuple[str, str, Any]]) -> list[Interrupt]:
    """The latest pauses of a step's unfinished tasks."""
    finished = {task for task, channel, _ in writes if channel not in _CONTROL_WRITES}
    paused = (value for task, channel, value in writes if channel == INTERRUPT and task not in finished)
    return [pause for value in paused for pause in pauses_in(value)]


def pauses_in(write: Any) -> list[Interrupt]:
    return [each for each in (write if isinstance(write, list | tuple) else [write]) if isinstance(each, Interrupt)]


def empty_channel(channel: BaseChannel) -> BaseChannel:
    return channel.from_checkpoint(MISSING)


def configured_durability(config: RunnableConfig) -> str | None:
    return config["configurable"].get(CONFIG_KEY_DURABILITY)


def has_next_step(checkpoint: Checkpoint) -> bool:
    """Whether a node is due, read from the trigger channels so that it needs no graph."""
    return any(_is_trigger(channel, value) for channel, value in checkpoint["channel_values"].items())


def _is_trigger(channel: str, value: Any) -> bool:
    if channel.startswith("join:"):
        arrived = value if isinstance(value, set) else value[0]  # A deferred join also holds a flag.
        return len(arrived) > channel.count("+")
    return channel == START or channel.startswith("branch:to:") or (channel == TASKS and bool(value))


def due_triggers(checkpoint: Checkpoint) -> list[str]:
    """The channels that start a node in the next step. That of a deferred node holds a flag, set when it may run."""
    triggers = {name: value for name, value in checkpoint["channel_values"].items() if _is_trigger(name, value)}
    flagged = {name: value for name, value in triggers.items() if name != START and isinstance(value, list | tuple)}
    return [name for name in triggers if name not in flagged or flagged[name][-1] is True]


def sent_nodes(checkpoint: Checkpoint) -> list[str]:
    return [send.node for send in checkpoint["channel_values"].get(TASKS, ())]


def without_failed_output(writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
    """A task whose router raised has its node's output, and a resume would take it as finished with nowhere to go.

    The output stays when an error handler takes over, since the run then goes on with it.
    """
    channels = {channel for channel, _ in writes}
    if ERROR not in channels or ERROR_SOURCE_NODE in channels:
        return writes
    return [write for write in writes if write[0] in _CONTROL_WRITES]


def could_have_written(graph: Pregel, checkpoint: Checkpoint) -> bool:
    """Whether the graph has every key and node that the checkpoint knows of."""
    nodes = {name for name in checkpoint["versions_seen"] if not name.startswith("__")}
    return nodes <= graph.nodes.keys() and checkpoint["channel_versions"].keys() <= graph.channels.keys()


def node_of_task(task_path: str, checkpoint: Checkpoint | None) -> str | None:
    kind, _, rest = task_path.partition(", ")
    if kind == "~__pregel_pull":
        return rest
    position = rest.partition(", ")[0]
    sends = sent_nodes(checkpoint) if checkpoint else []
    return sends[int(position)] if position.isdigit() and int(position) < len(sends) else None


def issue_ids_after(checkpoint_id: str) -> None:
    """Savers order checkpoints by the time in their ids, so a clock that lags would hide every new one."""
    try:
        written = checkpoint_ids.UUID(checkpoint_id)
    except ValueError:
        return
    if written.version == 6 and written.time > (checkpoint_ids._last_v6_timestamp or 0):
        checkpoint_ids._last_v6_timestamp = written.time  # type: ignore[assignment]


def time_of(checkpoint_id: str) -> float:
    ticks_at_unix_epoch = 0x01B21DD213814000
    return (checkpoint_ids.UUID(checkpoint_id).time - ticks_at_unix_epoch) / 1e7


def wrap_runs(stream: Any, astream: Any, *, update: Any, aupdate: Any) -> None:
    """Each takes `(method, graph, ...)`. A saver is told of neither a run's start nor its end."""
    patch(Pregel, "stream", takes=["input", "config", "durability"])(stream)
    patch(Pregel, "astream", takes=["input", "config", "durability"])(astream)
    patch(Pregel, "bulk_update_state", takes=["config", "supersteps"])(update)
    patch(Pregel, "abulk_update_state", takes=["config", "supersteps"])(aupdate)
