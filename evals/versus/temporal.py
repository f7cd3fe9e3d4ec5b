"""The example `report` on the mini durable engine and on Temporal, with the same failures and a change of worker."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

import kit
from evals.versus.durable import MINI, Crash
from evals.versus.pairs import Check, Pair, Side, Work
from graphs.report import RETRIES, build
from kit.mini import durable
from kit.temporal import DurableGraph, connect
from kit.testing import Prompt, scripted_lm
from programs.report import Plan, Summarize

REQUEST = "Compare Barban with Caldel."
HOLD_SECONDS = 2


@dataclass
class World:
    """Searches that fail a set number of times, a simulated model, and a count of everything that was asked of them."""

    failures: dict[str, list[type[Exception]]]
    calls: Counter[str] = field(default_factory=Counter)
    sent: list[str] = field(default_factory=list)

    def live(self, query: str) -> str:
        self.calls[query] += 1
        if self.calls[query] <= len(self.failures[query]):
            raise self.failures[query][self.calls[query] - 1]
        return f"{query} makes clocks."

    def archived(self, query: str) -> str:
        return f"{query} once made lamps."

    def deliver(self, text: str) -> str:
        self.sent.append(text)
        return text

    def reply(self, prompt: Prompt) -> dict[str, str]:
        self.calls["model"] += 1
        return {"first": "Barban", "second": "Caldel", "summary": " ".join(prompt.inputs.get("findings", ()))}


class _DiesAtTheHold(durable.VirtualClock):
    def sleep(self, seconds: float) -> None:
        if seconds > HOLD_SECONDS / 2:
            raise Crash
        super().sleep(seconds)


def on_the_mini(world: World, path: Path) -> None:
    retry = durable.RetryPolicy(RETRIES.max_attempts, RETRIES.initial_interval, non_retryable=(ValueError,))

    def plan(request: str) -> list[str]:
        names = dspy.Predict(Plan)(request=request)
        return [names.first, names.second]

    def summarize(findings: list[str]) -> str:
        return dspy.Predict(Summarize)(findings=sorted(findings)).summary

    def search(flow: durable.Workflow, query: str) -> str:
        try:
            return flow.execute_activity(world.live, query, retry=retry)
        except durable.ActivityError:
            return flow.execute_activity(world.archived, query)

    def report(flow: durable.Workflow, request: str) -> str:
        findings = [search(flow, query) for query in flow.execute_activity(plan, request)]
        summary = flow.execute_activity(summarize, findings)
        flow.sleep(HOLD_SECONDS)
        return flow.execute_activity(world.deliver, summary)

    with suppress(Crash):
        durable.run(report, REQUEST, history=path, clock=_DiesAtTheHold())
    durable.run(report, REQUEST, history=path)


async def on_temporal(address: str, world: World, path: Path) -> None:
    """The first worker stops after the summary, and a second takes the run from its history."""
    client = await connect(address)
    with closing(kit.checkpointer(path)) as saver:
        graph = DurableGraph(build(world.live, world.archived, world.deliver, saver), f"versus-{uuid.uuid4().hex}")
        run = await graph.start(client, {"request": REQUEST, "hold_seconds": HOLD_SECONDS}, id=graph.name)
        async with graph.worker(client):
            async for event in run.handle.fetch_history_events(wait_new_event=True):
                if event.HasField("timer_started_event_attributes"):
                    break
        async with graph.worker(client):
            await run.result()


def checks(address: str, folder: Path) -> Iterator[Check]:
    paths = (folder / str(number) for number in count())

    def story(on_the_server: bool, failures: dict[str, list[type[Exception]]]) -> dict[str, Any]:
        world = World(failures)
        with dspy.context(lm=scripted_lm(world.reply)):
            asyncio.run(on_temporal(address, world, next(paths))) if on_the_server else on_the_mini(world, next(paths))
        return {"calls": world.calls, "sent": world.sent}

    flaky: list[type[Exception]] = [ConnectionError] * (RETRIES.max_attempts - 1)
    worlds: list[Any] = [{"Barban": flaky, "Caldel": [*flaky, ConnectionError]}, {"Barban": [ValueError], "Caldel": []}]
    mini, real = ([story(on_the_server, world) for world in worlds] for on_the_server in (False, True))
    yield Check("Worker lost after the summary: same attempts, model calls and one message", mini, real, "runs")


class _Countdown(TypedDict):
    left: int


def _count_down(state: _Countdown) -> Command:
    return Command(update={"left": state["left"] - 1}, goto="step" if state["left"] > 1 else END)


@contextmanager
def _activities(address: str, folder: Path) -> Iterator[Work]:
    builder = StateGraph(_Countdown)
    graph = DurableGraph(builder.add_node("step", _count_down).add_edge(START, "step").compile(), uuid.uuid4().hex)

    async def take(steps: int) -> Any:
        client = await connect(address)
        async with graph.worker(client):
            return await (await graph.start(client, {"left": steps}, id=f"versus-{uuid.uuid4().hex}")).result()

    yield lambda steps: asyncio.run(take(steps))


def pair(address: str) -> Pair:
    return Pair(
        "Temporal",
        partial(checks, address),
        MINI,
        Side(["temporalio"], "import temporalio.client", partial(_activities, address)),
        step="A recorded activity",
        only_real="Workers on many machines, timers that need no process, signals, schedules, a UI",
    )
