"""The message histories that this process read last, so that a thread's next turn reads only what is new."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, DeltaChannelHistory

from kit.runtime.checkpoints.extract import FOLDED
from kit.runtime.messages import MessageLog

_SHORTEST_WORTH_KEEPING = 16
_MOST_MESSAGES = 20_000
_LONGEST_CATCH_UP = 100


@dataclass
class _Kept:
    checkpoint_id: str
    messages: list[Any]
    fields: list[Any]  # A copy of each message's fields, which shows whether anyone has changed one in place.

    def is_intact(self) -> bool:
        try:
            return list(map(vars, self.messages)) == self.fields
        except ValueError:  # An array was swapped for another.
            return False


class RecentHistories:
    """Used under the saver's lock."""

    def __init__(self, saver: BaseCheckpointSaver) -> None:
        self._saver = saver
        self._kept: OrderedDict[tuple[str, str], _Kept] = OrderedDict()
        self._size = 0

    def read(
        self, config: RunnableConfig, key: str, channel: MessageLog, read_all: Callable[[], DeltaChannelHistory]
    ) -> DeltaChannelHistory:
        place = config["configurable"]
        kept = self._take((place["thread_id"], key))
        history = self._catch_up(kept, config, key) if kept and kept.is_intact() else None
        copies = dict(zip(map(id, kept.messages), kept.fields, strict=True)) if kept and history else {}
        history = history or read_all()
        log = channel.from_checkpoint(history.get("seed"))
        log.replay_writes(history["writes"])
        messages = log.get()
        if len(messages) >= _SHORTEST_WORTH_KEEPING:
            fields = [copies.get(id(message)) or _copy(vars(message)) for message in messages]
            self._keep((place["thread_id"], key), _Kept(place["checkpoint_id"], list(messages), fields))
        return {"seed": messages, "writes": []}

    def _catch_up(self, kept: _Kept, config: RunnableConfig, key: str) -> DeltaChannelHistory | None:
        """What was written since, if the checkpoint descends from the kept one with no snapshot or pruning between."""
        writes: list[Any] = []
        saved = self._saver.get_tuple(config)
        for _ in range(_LONGEST_CATCH_UP):
            if saved and saved.checkpoint["id"] == kept.checkpoint_id:
                return {"seed": list(kept.messages), "writes": writes}
            saved = self._saver.get_tuple(saved.parent_config) if saved and saved.parent_config else None
            if saved is None or FOLDED in saved.metadata or key in saved.checkpoint["channel_values"]:
                break
            writes[:0] = [write for write in saved.pending_writes or () if write[1] == key]
        return None

    def _take(self, name: tuple[str, str]) -> _Kept | None:
        kept = self._kept.pop(name, None)
        self._size -= len(kept.messages) if kept else 0
        return kept

    def _keep(self, name: tuple[str, str], kept: _Kept) -> None:
        self._kept[name] = kept
        self._size += len(kept.messages)
        while self._size > _MOST_MESSAGES and len(self._kept) > 1:
            self._take(next(iter(self._kept)))


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
