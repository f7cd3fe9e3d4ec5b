"""The mini hub beside the werewolf graph: the same players and moderator, with the routing done by each."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Overwrite

from evals.versus.pairs import Check, Pair, Side, Work
from graphs.werewolf import build
from kit.mini import conversation
from programs import hub as real_hub
from programs.werewolf import GOALS, Player, Seat, or_pass
from programs.werewolf_rules import PACK, dawn, deal, dusk, living, seat

SEEDS = range(2)
EVERYONE = conversation.EVERYONE


class Table:
    """A game in plain code. The moderator's rules say what to send and on which channel; the mini says who gets it."""

    def __init__(self, players: Mapping[str, Any], seed: int) -> None:
        self.players = players
        self.game: Any = {}
        dealt: Any = deal({"seed": seed})
        self.hub = conversation.Hub(dealt["alive"])
        self.hub.open(PACK, living(dealt, "wolf"))
        self.announce(dealt)

    def play(self) -> str:
        while self.game["status"] == "playing":
            self.talk(PACK, "wolf")
            self.announce(dawn(self.poll("wolf", "seer")))
            if self.game["status"] == "playing":
                self.talk(EVERYONE, *GOALS)
                self.announce(dusk(self.poll(*GOALS)))
        return self.game["status"]

    def announce(self, update: dict[str, Any]) -> None:
        news = update["messages"].value if isinstance(update["messages"], Overwrite) else update["messages"]
        for message in news:
            to = message["to"][0] if message["channel"] == real_hub.DIRECT else EVERYONE
            self.hub.send(message["sender"], to, message["text"])
        for name in set(self.hub.inboxes) - set(update["alive"]):
            self.hub.leave(name)
        self.game |= update | {"messages": []}

    def talk(self, channel: str, *roles: str) -> None:
        for name in living(self.game, *roles):
            if text := self.move("speak", name, self.hub.inboxes[name]):
                self.hub.send(name, channel, " ".join(text.split()))

    def poll(self, *roles: str) -> Any:
        voters = living(self.game, *roles)
        ballots = self.hub.fan_out(voters, lambda name, inbox: self.move("vote", name, inbox), lambda name: None)
        return self.game | {"ballots": ballots, "messages": self.hub.log}

    def move(self, kind: str, name: str, inbox: list[conversation.Message]) -> str | None:
        given = seat(self.game, name)
        given["heard"] = lines(inbox)
        return or_pass(getattr(self.players[given["role"]], kind), given)


def lines(inbox: list[conversation.Message]) -> list[str]:
    return [f"{sender}{'' if to == EVERYONE else ' (in secret)'}: {text}" for sender, to, text in inbox]


@dataclass
class Watched:
    """A player that keeps every seat that it was given."""

    player: Player
    seats: list[Seat]

    def speak(self, given: Seat) -> str:
        self.seats.append(given)
        return self.player.speak(given)

    def vote(self, given: Seat) -> str:
        self.seats.append(given)
        return self.player.vote(given)


def checks(folder: Path) -> Iterator[Check]:
    seats: tuple[list[Seat], list[Seat]] = [], []
    ours, theirs = ({role: Watched(Player(role), kept) for role in GOALS} for kept in seats)
    mini, real = [], []
    for seed in SEEDS:
        game, table = build(theirs).invoke({"seed": seed}), Table(ours, seed)
        status = table.play()
        real += [
            (game["status"], name, line) for name in game["roles"] for line in real_hub.inbox(game["messages"], name)
        ]
        mini += [(status, name, line) for name, inbox in table.hub.inboxes.items() for line in lines(inbox)]
    yield Check("Werewolf: same deliveries, and same ending", mini, real, "deliveries")
    # Votes are cast at once, so the order in which the seats were seen is chance.
    yield Check("Werewolf: same view for each move", sorted(seats[0], key=repr), sorted(seats[1], key=repr), "moves")


@contextmanager
def _mini_messages(folder: Path) -> Iterator[Work]:
    def work(steps: int) -> None:
        hub = conversation.Hub("abcdef")
        for _ in range(steps):
            hub.send("a", EVERYONE, "Hello.")

    yield work


class _Talk(TypedDict):
    turns: int
    messages: Annotated[list, operator.add]


@contextmanager
def _real_messages(folder: Path) -> Iterator[Work]:
    hub = real_hub.Hub("abcdef", {})
    builder = StateGraph(_Talk).add_node("say", lambda state: {"messages": [hub.broadcast("a", "Hello.")]})
    builder.add_conditional_edges("say", lambda state: "say" if len(state["messages"]) < state["turns"] else END)
    graph: Any = builder.add_edge(START, "say").compile()
    yield lambda steps: graph.invoke({"turns": steps})


PAIR = Pair(
    "Werewolf's hub",
    checks,
    Side(["kit.mini.conversation"], "import kit.mini.conversation", _mini_messages),
    Side(["programs.hub", "langgraph"], "import programs.hub, langgraph.graph", _real_messages),
    step="A turn's broadcast",
    only_real="Messages as graph state, so a game can be paused, forked, traced and compiled",
)
