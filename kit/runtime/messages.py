"""A message history whose checkpoints store what changed."""

from typing import Annotated

from langchain_core.messages import AnyMessage

from kit.private.langgraph.checkpoints import AddMessagesDelta

_FEWEST_UPDATES_BETWEEN_SNAPSHOTS = 100


class MessageLog(AddMessagesDelta):
    """Takes a snapshot only when replaying the updates would cost more than reading one.

    A history that only grows is its own shortest record and gets none; a trimmed one gets small, frequent ones.
    """

    @property
    def snapshot_frequency(self) -> int:
        return _FEWEST_UPDATES_BETWEEN_SNAPSHOTS + (len(self.value) if self.is_available() else 0)

    @snapshot_frequency.setter
    def snapshot_frequency(self, _: int) -> None:
        """LangGraph passes the frequency to each copy of a channel; here it follows from the length."""


Messages = Annotated[list[AnyMessage], MessageLog()]
