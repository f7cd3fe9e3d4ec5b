"""Seeded random graphs, and one script that drives either engine through pauses, crashes, an edit and a fork."""

import json
import operator
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langgraph import graph as langgraph
from langgraph import types
from langgraph.checkpoint.memory import InMemorySaver

from kit.mini import checkpoints, graph

START, END = graph.START, graph.END
MOST_RESUMES = 6


@dataclass(frozen=True)
class Engine:
    StateGraph: Any
    Send: Any
    Command: Any
    interrupt: Callable[[Any], Any]
    saver: Callable[[], Any]
    options: dict[str, Any]


MINI = Engine(graph.StateGraph, graph.Send, graph.Command, graph.interrupt, checkpoints.SqliteSaver, {})
# By default LangGraph saves in the background, and a checkpoint can then show a join's arrivals from a later step.
REAL = Engine(langgraph.StateGraph, types.Send, types.Command, types.interrupt, InMemorySaver, {"durability": "sync"})


class State(TypedDict, total=False):
    left: int
    right: int
    log: Annotated[list[str], operator.add]  # Its order shows the order in which updates were merged.
    total: Annotated[int, operator.add]
    peak: Annotated[int | None, lambda old, new: max(old, new)]


class Outage(Exception):
    """Raised the first time that a node runs."""


def build(seed: int, engine: Engine) -> Any:
    """Up to six nodes and a worker, with branches, loops, fan-out, joins and Sends. One node may be faulty."""
    rng = random.Random(seed)
    names = rng.sample("abcdefgh", rng.randint(2, 6))
    faulty, fault = rng.choice(names), rng.choice([None] * 5 + ["outage", "outage", "raises", "junk", "lost"])
    builder = engine.StateGraph(State)
    for name in [*names, "worker"]:
        builder.add_node(name, _node(name, rng, engine, fault if name == faulty else None))
    builder.add_edge(START, names[0]).add_edge("worker", rng.choice([names[-1], END]))
    for position, name in enumerate([START, *names]):
        later = [*names[position:], END]
        for target in rng.sample(later, min(len(later), rng.choice([0, 1, 1, 2]))):
            builder.add_edge(name, target)
        if rng.random() < 0.5:
            routes = [rng.sample([*later, rng.choice(names), "worker"], rng.randint(0, 2)) for _ in range(3)]
            routes += [["nowhere"]] if (name, fault) == (faulty, "lost") else []
            builder.add_conditional_edges(name, _router(routes, engine), [*names, "worker", END])
    if len(names) > 2 and rng.random() < 0.5:
        builder.add_edge(rng.sample(names[:-1], 2), names[-1])
    return builder.compile(checkpointer=engine.saver())


def _digest(state: State) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode()) % 1000


def _node(name: str, rng: random.Random, engine: Engine, fault: str | None) -> Callable[[Any], Any]:
    """What it writes depends on all that it saw, so a difference anywhere spreads."""
    keys = [
        key
        for key in ("left", "right", "total", "peak", "undeclared")
        if rng.random() < (0.15 if key in ("left", "right") else 0.4)
    ]
    pauses, style = rng.choice([0] * 8 + [1, 2]), rng.choice(["append"] * 12 + ["overwrite", "silent"])
    outages = [Outage()] if fault == "outage" else []

    def node(state: Any) -> Any:
        if outages:
            raise outages.pop()
        if fault == "raises":
            raise ZeroDivisionError
        answers = [engine.interrupt(f"{name} {_digest(state)} asks {n}") for n in range(pauses)]
        log = [f"{name} {_digest(state)}", *answers]
        update = dict.fromkeys(keys, _digest(state)) | {"log": {graph.OVERWRITE: log} if style == "overwrite" else log}
        return 7 if fault == "junk" else None if style == "silent" else update

    return node


def _router(routes: list[list[str]], engine: Engine) -> Callable[[Any], list[Any]]:
    def route(state: Any) -> list[Any]:
        chosen = routes[_digest(state) % len(routes)]
        sends = [engine.Send("worker", {"left": n}) for n in range(1 + _digest(state) % 3) if "worker" in chosen]
        return [*(name for name in chosen if name != "worker"), *sends]

    return route


def observe(seed: int, engine: Engine) -> dict[str, Any]:
    """All that the engine showed on the graph of that seed. After an error, only its kind counts."""
    compiled, rng = build(seed, engine), random.Random(-seed)
    limit = {"recursion_limit": rng.randint(3, 9), "max_concurrency": 1}
    thread = {"configurable": {"thread_id": "1"}} | limit
    seen: dict[str, Any] = {}

    def settle(label: str, given: Any, config: dict[str, Any]) -> None:
        for turn in range(MOST_RESUMES):
            try:
                result = compiled.invoke(given, config, **engine.options)
            except Outage:
                seen["outage"], result = True, compiled.invoke(None, thread, **engine.options)
            pauses = result.pop("__interrupt__", [])
            seen[f"{label}, result {turn}"] = result, sorted(pause.value for pause in pauses)
            seen[f"{label}, state {turn}"] = compiled.get_state(thread).values
            if not pauses:
                seen[f"{label}, history"] = [
                    (past.values, sorted(past.next)) for past in compiled.get_state_history(thread)
                ]
                return
            answers = {pause.id: f"yes to {pause.value}" for pause in pauses}
            given, config = engine.Command(resume=answers if len(pauses) > 1 else answers[pauses[0].id]), thread
        raise TimeoutError("The graph pauses for ever.")

    try:
        settle("run", {"left": seed}, thread)
        past = list(compiled.get_state_history(thread))
        earlier = rng.choice(past[1:])
        edited = compiled.update_state(earlier.config, {"right": -1, "log": ["edit"]}, rng.choice(sorted(earlier.next)))
        settle("edit", None, edited | limit)
        settle("fork", None, rng.choice(past[1:]).config | limit)
        settle("second input", {"total": 5}, thread)
    except Exception as error:
        seen["error"] = type(error).__name__
    return seen
