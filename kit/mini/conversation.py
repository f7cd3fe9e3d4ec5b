"""Mini conversations between agents: a message hub, a round-robin chat, and role play.

Each agent is a function of what it has heard. The three differ only in who hears what, and who speaks next.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

EVERYONE = "all"


class Message(NamedTuple):
    sender: str
    to: str
    text: str


Agent = Callable[[list[Message]], str]


class Hub:
    """Keeps secrets by routing. An agent is shown only its inbox, so it cannot leak what was never delivered."""

    def __init__(self, members: Iterable[str]) -> None:
        self.inboxes: dict[str, list[Message]] = {name: [] for name in members}
        if EVERYONE in self.inboxes:
            raise ValueError(f"{EVERYONE!r} is the channel of every member, so no member may have that name.")
        self.channels: dict[str, set[str]] = {EVERYONE: set(self.inboxes)}
        self.log: list[Message] = []
        self.failures: list[tuple[str, Exception]] = []

    def open(self, channel: str, members: Collection[str]) -> None:
        if channel in self.channels or channel in self.inboxes:
            raise ValueError(f"The name {channel!r} is taken.")
        if strangers := sorted(set(members) - set(self.inboxes)):
            raise ValueError(f"{', '.join(strangers)} cannot join {channel!r}: the hub has no such member.")
        self.channels[channel] = set(members)

    def leave(self, member: str) -> None:
        """The member keeps its inbox, and hears no more from any channel."""
        for members in self.channels.values():
            members.discard(member)

    def send(self, sender: str, to: str, text: str) -> None:
        """To a channel, or directly to one member. The sender may be an outsider, such as a game's host."""
        if to not in self.channels and to not in self.inboxes:
            raise ValueError(f"There is no channel or member {to!r}.")
        if to in self.channels and sender in self.inboxes and sender not in self.channels[to]:
            raise PermissionError(f"{sender} is not in the channel {to!r}.")
        self.log.append(message := Message(sender, to, text))
        for name in self.channels.get(to, {sender, to}) & self.inboxes.keys():
            self.inboxes[name].append(message)

    def fan_out(
        self, members: Sequence[str], ask: Callable[[str, list[Message]], Any], default: Callable[[str], Any]
    ) -> dict[str, Any]:
        """Ask all at once, so that nobody hears another's answer. One that fails gets its default move."""
        with ThreadPoolExecutor() as pool:
            asked = {name: pool.submit(copy_context().run, ask, name, list(self.inboxes[name])) for name in members}
        answers = {}
        for name, future in asked.items():
            try:
                answers[name] = future.result()
            except Exception as error:
                self.failures.append((name, error))
                answers[name] = default(name)
        return answers


class Chat(NamedTuple):
    status: Literal["done", "turn_cap"]
    transcript: list[Message]


def round_robin(agents: Mapping[str, Agent], task: str, stop_word: str = "TERMINATE", max_turns: int = 12) -> Chat:
    """Everyone hears everything, and speaks in turn. The cap is there because a model may never say the word."""
    hub = Hub(agents)
    hub.send("task", EVERYONE, task)
    for name in islice(cycle(agents), max_turns):
        hub.send(name, EVERYONE, text := agents[name](list(hub.inboxes[name])))
        if _signals(text, stop_word):
            return Chat("done", hub.log)
    return Chat("turn_cap", hub.log)


def role_play(
    instructor: Agent, solver: Agent, task: str, roles: tuple[str, str], done: str = "TASK_DONE", max_turns: int = 8
) -> Chat:
    """One agent gives an instruction a turn and the other carries it out. Private briefings keep them in role."""
    lead, helper = roles
    if lead == helper:
        raise ValueError(f"The two roles need different names, not {lead!r} twice.")
    hub = Hub(roles)
    hub.send("task", lead, f"You are the {lead}. Give the {helper} one instruction a turn. At the end, say {done}.")
    hub.send("task", helper, f"You are the {helper}. Carry out each instruction of the {lead}, and never give one.")
    hub.send("task", EVERYONE, task)
    for _ in range(max_turns):
        hub.send(lead, helper, instruction := instructor(list(hub.inboxes[lead])))
        if _signals(instruction, done):  # Only the instructor can end it: a solver would call its own work finished.
            return Chat("done", hub.log)
        hub.send(helper, lead, solver(list(hub.inboxes[helper])))
    return Chat("turn_cap", hub.log)


def _signals(text: str, word: str) -> bool:
    """Only as the last word: "I will say TERMINATE when it works" does not end a chat."""
    return [last.strip(".!*`'\"<>") for last in text.split()[-1:]] == [word]
