"""A message history whose checkpoints store what changed."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from langchain_core.messages import AnyMessage, RemoveMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.graph.message import add_messages

from kit.private.langgraph.checkpoints import DELTAS_ARE_SOUND, stock_message_reducer

_FEWEST_UPDATES_BETWEEN_SNAPSHOTS = 100


def _add_all(messages: Any, writes: Sequence[Any]) -> Any:
    """`add_messages` for each write in turn. Those between two removals go in one call, to keep a replay linear."""
    batch: list[Any] = []
    for write in writes:
        new = convert_to_messages(write if isinstance(write, list) else [write])
        if any(isinstance(message, RemoveMessage) for message in new):
            messages, batch = add_messages(add_messages(messages, batch), new), []  # type: ignore[arg-type]
        else:
            batch += new
    return add_messages(messages, batch) if batch else messages


class MessageLog(DeltaChannel):
    """Takes a snapshot only when replaying the updates would cost more than reading one.

    A history that only grows is its own shortest record and gets none; a trimmed one gets small, frequent ones.
    """

    def __init__(self, reducer: Any = stock_message_reducer, typ: Any = None, **options: Any) -> None:
        super().__init__(reducer, typ, **options)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        # LangGraph gives text a lasting id only if the graph declares its own reducer, which lacks some removals.
        working = type(self)(_add_all, self.typ)
        working.key = self.key
        return super(MessageLog, working).from_checkpoint([] if checkpoint is None else checkpoint)

    def checkpoint(self) -> Any:
        return super().checkpoint() if DELTAS_ARE_SOUND else self.value

    @property
    def snapshot_frequency(self) -> int:
        return _FEWEST_UPDATES_BETWEEN_SNAPSHOTS + (len(self.value) if self.is_available() else 0)

    @snapshot_frequency.setter
    def snapshot_frequency(self, _: int) -> None:
        """LangGraph passes the frequency to each copy of a channel; here it follows from the length."""


Messages = Annotated[list[AnyMessage], MessageLog()]
