"""A message hub. A message's recipients are fixed when it is sent, and an inbox holds only what was addressed to it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import kit

EVERYONE, DIRECT = "everyone", "direct"


class Message(TypedDict):
    sender: str
    channel: str
    to: list[str]
    text: str


@dataclass(frozen=True)
class Hub:
    """`members` are those present now, and `channels` names the members of each private channel."""

    members: Sequence[str]
    channels: Mapping[str, Sequence[str]]

    def broadcast(self, sender: str, text: str) -> Message:
        return self._message(sender, EVERYONE, self.members, text)

    def post(self, sender: str, channel: str, text: str) -> Message:
        if sender not in self.channels.get(channel, ()):
            raise kit.KitError(f"{sender} is not in the channel {channel!r}. Add them to it, or broadcast.")
        return self._message(sender, channel, self.channels[channel], text)

    def direct(self, sender: str, recipient: str, text: str) -> Message:
        if recipient not in self.members:
            raise kit.KitError(f"{recipient} is not in the hub. It has: {', '.join(self.members)}.")
        return self._message(sender, DIRECT, [sender, recipient], text)

    def _message(self, sender: str, channel: str, audience: Sequence[str], text: str) -> Message:
        # On one line, so that no text can pass for a second message from someone else.
        line = " ".join(text.split())
        return Message(
            sender=sender, channel=channel, to=[name for name in self.members if name in audience], text=line
        )


def inbox(messages: Iterable[Message], name: str) -> list[str]:
    return [
        f"{message['sender']}{'' if message['channel'] == EVERYONE else ' (in secret)'}: {message['text']}"
        for message in messages
        if name in message["to"]
    ]
