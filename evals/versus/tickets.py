"""The mini graph beside LangGraph: the help desk through a crash, a pause and a fork, and then random graphs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypedDict
from unittest.mock import patch

import kit
from evals.versus import tickets_on_minis
from evals.versus.bridge import on_the_minis
from evals.versus.pairs import Check, Pair, Side, Work
from evals.versus.random_graphs import MINI, REAL, Engine, observe
from evals.versus.simulated import TICKETS
from graphs import tickets
from kit.mini.checkpoints import SqliteSaver
from kit.mini.graph import END, START
from programs.ticket_rules import POLICIES

RANDOM_GRAPHS = 100
# Each ticket with its cap on tokens. The last is too low for a second draft.
CASES = [*((ticket, 30_000) for ticket in TICKETS), (TICKETS[1], 1)]


@dataclass
class Desk:
    """Drives one side. Every act opens the file and builds the graph anew, as another process would."""

    build: Callable[..., Any]
    saver: Callable[[], Any]
    engine: Engine
    stops: list[Any] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)
    sent: list[str] = field(default_factory=list)

    def deliver(self, text: str) -> str:
        self.sent.append(text)
        return text

    def handle(self, ticket: str, max_tokens: int) -> None:
        thread = {"configurable": {"thread_id": f"{ticket} {max_tokens}"}}

        @contextmanager
        def act(name: str) -> Iterator[Any]:
            with closing(self.saver()) as saver:
                yield (graph := self.build(self.deliver, max_tokens=max_tokens, checkpointer=saver))
                now = graph.get_state(thread)
                self.stops.append((name, now.values, now.next, [pause.value["args"] for pause in now.interrupts]))

        def answer_if_paused(answer: Any) -> None:
            if self.stops[-1][-1]:
                with act("answered") as graph:
                    graph.invoke(self.engine.Command(resume=answer), thread)

        with act("the policies vanish") as graph, patch.dict(POLICIES, clear=True), suppress(KeyError):
            graph.invoke({"ticket": ticket}, thread)
        with act("resumed") as graph:
            graph.invoke(None, thread)
        answer_if_paused({"args": {"text": "Edited by a person."}})
        with act("forked before the first draft") as graph:
            if drafts := [past for past in graph.get_state_history(thread) if past.next == ("draft",)]:
                graph.invoke(None, graph.update_state(drafts[-1].config, {"policy": POLICIES["billing"]}))
        answer_if_paused(ticket != TICKETS[0])
        with act("read") as graph:
            self.steps += reversed([(past.next, past.values) for past in graph.get_state_history(thread)])


def desks(folder: Path) -> tuple[Desk, Desk]:
    mini = Desk(tickets_on_minis.build, partial(SqliteSaver, folder / "mini.db"), MINI)
    real = Desk(tickets.build, partial(kit.checkpointer, folder / "real.db"), REAL)
    with on_the_minis():
        for case in CASES:
            real.handle(*case)
            mini.handle(*case)
    return mini, real


def checks(folder: Path) -> Iterator[Check]:
    mini, real = desks(folder)
    yield Check("Tickets: same path, and same state at each step", mini.steps, real.steps, "checkpoints")
    yield Check("Tickets: same stop after each crash, pause and fork", mini.stops, real.stops, "stops")
    if mini.sent or real.sent:  # A real model's reviews may let no draft through.
        yield Check("Tickets: same replies sent", mini.sent, real.sent, "replies")
    ours, theirs = ([observe(seed, engine) for seed in range(RANDOM_GRAPHS)] for engine in (MINI, REAL))
    yield Check("Random graphs: same states and kinds of error", ours, theirs, "graphs")


class _Countdown(TypedDict):
    left: int


@contextmanager
def _supersteps(engine: Engine, saver: Callable[[Path], Any], folder: Path) -> Iterator[Work]:
    builder = engine.StateGraph(_Countdown).add_node("tick", lambda state: {"left": state["left"] - 1})
    builder.add_edge(START, "tick").add_conditional_edges("tick", lambda state: "tick" if state["left"] else END)
    with closing(saver(folder / "steps.db")) as opened:
        graph = builder.compile(checkpointer=opened)
        yield lambda steps: graph.invoke({"left": steps}, {"configurable": {"thread_id": "1"}})


PAIR = Pair(
    "LangGraph",
    checks,
    Side(["kit.mini.graph", "kit.mini.checkpoints"], "import kit.mini.graph", partial(_supersteps, MINI, SqliteSaver)),
    Side(["langgraph"], "import langgraph.graph", partial(_supersteps, REAL, kit.checkpointer)),
    step="A superstep saved in SQLite",
    only_real="Nodes that run at once, async, streaming, subgraphs, retries, stores, Postgres, state that is not JSON",
)
