"""What the checkpointer needs of LangGraph beyond its public names."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINT_MAP,
    CONFIG_KEY_DURABILITY,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_STRICT_RESUME,
    CONFIG_KEY_TASK_ID,
    ERROR_SOURCE_NODE,
    NULL_TASK_ID,
)
from langgraph._internal._typing import MISSING
from langgraph.channels.base import BaseChannel
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES as SAFE_TYPES
from langgraph.checkpoint.serde.jsonplus import _msgpack_default as stock_encoding
from langgraph.checkpoint.serde.types import ERROR, TASKS
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.constants import START
from langgraph.graph.message import _add_messages_indexed
from langgraph.pregel import Pregel
from langgraph.pregel._executor import BackgroundExecutor
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._messages import _messages_delta_reducer
from langgraph.pregel._task_status import CONTROL_WRITES

__all__ = ["NULL_TASK_ID", "SAFE_TYPES", "DeltaSnapshot", "stock_encoding"]

# How the stored path of a task shows that a node called it (a `@task`), or that it is an error handler.
CALLED_TASK_PREFIX = "~__pregel_push, ~"
ERROR_HANDLER_PATH = "%, node_error_handler, %"


def wrap_graph_method(name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(Pregel, name)
    setattr(Pregel, name, functools.wraps(original)(wrap(original)))


def store_in_line(applies: Callable[[dict[str, Any]], bool]) -> None:
    """Under `sync` durability the loop waits for its writes anyway, so spare them the trip to another thread.

    An update is then also stored before it is streamed.
    """
    submit = BackgroundExecutor.submit
    position_of_config = {"put_writes": 0, "_put_checkpoint_after_previous": 2}

    @functools.wraps(submit)
    def submit_or_call(self: BackgroundExecutor, function: Any, *args: Any, **options: Any) -> Future[Any]:
        position = position_of_config.get(getattr(function, "__name__", ""))
        settings = {} if position is None else args[position]["configurable"]
        if settings.get(CONFIG_KEY_DURABILITY) != "sync" or not applies(settings):
            return submit(self, function, *args, **options)
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
            self.tasks[future] = (False, True)  # Raised when the run ends, like that of any background write.
        return future

    BackgroundExecutor.submit = submit_or_call  # type: ignore[method-assign, assignment]


@functools.cache
def start_subgraphs_afresh(applies: Callable[[Any], bool]) -> None:
    """For savers that it applies to, a resume gives a subgraph that remembers (`checkpointer=True`) its new input.

    LangGraph takes that subgraph's last checkpoint for the call under way, even one that ended an earlier call.
    """
    first = PregelLoop._first

    @functools.wraps(first)
    def first_of_this_call(self: PregelLoop, **options: Any) -> Any:
        settings = self.config["configurable"]
        if self.is_nested and self._loaded_latest and settings.get(CONFIG_KEY_RESUMING) and applies(self.checkpointer):
            parents = self.checkpoint_metadata.get("parents", {})
            is_this_call = settings.get(CONFIG_KEY_CHECKPOINT_MAP, {}).items() <= parents.items()
            if not (is_this_call or has_next_step(self.checkpoint)):
                settings[CONFIG_KEY_RESUMING] = False
        return first(self, **options)

    PregelLoop._first = first_of_this_call  # type: ignore[method-assign]


def outermost_config(graph: Pregel, config: RunnableConfig | None) -> RunnableConfig | None:
    """The config that a call will run under, or None when it is a subgraph's part in a larger run."""
    merged = ensure_config(graph.config, config)
    return None if CONFIG_KEY_TASK_ID in merged["configurable"] else merged


def saver_of(graph: Pregel, config: RunnableConfig) -> Any:
    """The saver that a run will really use: in an evaluation, a throwaway one stands in for the graph's own."""
    unset: dict[str, Any] = dict.fromkeys(("output_keys", "interrupt_before", "interrupt_after"))
    return graph._defaults(ensure_config(config), stream_mode=(), print_mode=(), **unset)[4]


def strict_resume() -> dict[str, bool]:
    """Settings under which an answer to a request that is no longer pending raises `UnknownInterruptError`."""
    return {CONFIG_KEY_STRICT_RESUME: True}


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


def without_failed_output(writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
    """A task whose router raised has its node's output, and a resume would take it as finished with nowhere to go.

    The output stays when an error handler takes over, since the run then goes on with it.
    """
    channels = {channel for channel, _ in writes}
    if ERROR not in channels or ERROR_SOURCE_NODE in channels:
        return writes
    return [write for write in writes if write[0] in CONTROL_WRITES]


def could_have_written(graph: Pregel, checkpoint: Checkpoint) -> bool:
    """Whether the graph has every key and node that the checkpoint knows of."""
    nodes = {name for name in checkpoint["versions_seen"] if not name.startswith("__")}
    return nodes <= graph.nodes.keys() and checkpoint["channel_versions"].keys() <= graph.channels.keys()


def node_of_task(task_path: str, checkpoint: Checkpoint | None) -> str | None:
    kind, _, rest = task_path.partition(", ")
    if kind == "~__pregel_pull":
        return rest
    position = rest.partition(", ")[0]
    sends = checkpoint["channel_values"].get(TASKS, ()) if checkpoint else ()
    return sends[int(position)].node if position.isdigit() and int(position) < len(sends) else None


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


class AddMessagesDelta(DeltaChannel):
    """A delta channel that merges exactly as `add_messages` does."""

    def __init__(self, reducer: Any = None, typ: Any = None, *, snapshot_frequency: int = 100) -> None:
        # LangGraph gives strings and tuples lasting ids only for this reducer, and then calls its indexed form.
        super().__init__(cast(Any, _messages_delta_reducer), typ, snapshot_frequency=snapshot_frequency)
        self._indexed_reducer = _add_each


def _add_each(messages: Any, writes: Sequence[Any], index: Any) -> tuple[Any, Any, Any]:
    merged = (messages, None, None)
    for write in writes:
        merged = _add_messages_indexed(merged[0], write, index)  # type: ignore[assignment]
        index = None if merged[1] is None else merged
    return merged
