"""The mini durable engine beside LangGraph's functional API, which also resumes by replaying recorded results."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy

import kit
from evals.versus.pairs import Check, Pair, Side, Work
from kit.mini import durable

ATTEMPTS = 3


class Crash(BaseException):
    """Stands for the death of the process: no retry and no fallback sees it."""


@dataclass
class World:
    """A search that fails at first, and a mail server that takes a message just before the sender dies."""

    failures: list[type[Exception]]
    honours_keys: bool
    calls: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    delivered: int = 0

    def plan(self, topic: str) -> str:
        self.calls.append("plan")
        return f"facts about {topic}"

    def search(self, query: str) -> str:
        self.calls.append("search")
        if len(self.failures) >= (attempt := self.calls.count("search")):
            raise self.failures[attempt - 1]
        return f"three {query}"

    def send(self, text: str, key: str) -> str:
        self.calls.append("send")
        self.delivered += not (self.honours_keys and key in self.keys)
        self.keys.add(key)
        if self.calls.count("send") == 1:
            raise Crash
        return f"sent {text}"


def _on_the_mini(world: World, path: Path, resuming: bool) -> str:
    def send(text: str) -> str:
        return world.send(text, durable.idempotency_key())

    def report(flow: durable.Workflow, topic: str) -> str:
        retry = durable.RetryPolicy(ATTEMPTS, non_retryable=(ValueError,))
        found = flow.execute_activity(world.search, flow.execute_activity(world.plan, topic), retry=retry)
        return flow.execute_activity(send, found)

    return durable.run(report, "bees", history=path)


def _on_langgraph(world: World, path: Path, resuming: bool) -> str:
    retry = RetryPolicy(initial_interval=0.001, max_attempts=ATTEMPTS, jitter=False, retry_on=ConnectionError)
    plan = task(lambda topic: world.plan(topic))
    search: Any = task(lambda query: world.search(query), retry_policy=retry)  # type: ignore[call-overload]
    send = task(lambda text: world.send(text, get_config()["metadata"]["langgraph_checkpoint_ns"]))

    with closing(kit.checkpointer(path)) as saver:

        @entrypoint(checkpointer=saver)
        def report(topic: str) -> str:
            return send(search(plan(topic).result()).result()).result()

        return str(report.invoke(None if resuming else "bees", {"configurable": {"thread_id": "1"}}))


def story(engine: Callable[[World, Path, bool], str], world: World, path: Path) -> dict[str, Any]:
    """Run until the crash, and then again."""
    try:
        with suppress(Crash):
            engine(world, path, False)
        result = engine(world, path, True)
    except (durable.ActivityError, ConnectionError, ValueError) as error:
        result = getattr(error, "kind", type(error).__name__)
    return {"result": result, "calls": world.calls, "delivered": world.delivered}


def checks(folder: Path) -> Iterator[Check]:
    paths = (folder / str(number) for number in count())

    def check(claim: str, *worlds: tuple[list[type[Exception]], bool]) -> Check:
        mini, real = (
            [story(engine, World(*world), next(paths)) for world in worlds] for engine in (_on_the_mini, _on_langgraph)
        )
        return Check(claim, mini, real, "runs")

    flaky: list[type[Exception]] = [ConnectionError] * (ATTEMPTS - 1)
    yield check(
        "Same attempts before giving up, or not retrying", ([*flaky, ConnectionError], True), ([ValueError], True)
    )
    yield check("After a crash: same repeats, with and without a key", (flaky, True), (flaky, False))


@contextmanager
def _mini_activities(folder: Path) -> Iterator[Work]:
    def workflow(flow: durable.Workflow, steps: int) -> list[int]:
        return [flow.execute_activity(int, n) for n in range(steps)]

    runs = count()
    yield lambda steps: durable.run(workflow, steps, history=folder / f"{next(runs)}.jsonl")


@contextmanager
def _real_tasks(folder: Path) -> Iterator[Work]:
    step, runs = task(lambda n: n), count()
    with closing(kit.checkpointer(folder / "tasks.db")) as saver:
        workflow: Any = entrypoint(checkpointer=saver)(lambda steps: [step(n).result() for n in range(steps)])
        yield lambda steps: workflow.invoke(steps, {"configurable": {"thread_id": str(next(runs))}})


MINI = Side(["kit.mini.durable"], "import kit.mini.durable", _mini_activities)
PAIR = Pair(
    "LangGraph's tasks",
    checks,
    MINI,
    Side(["langgraph"], "import langgraph.func", _real_tasks),
    step="A recorded activity",
    only_real="Tasks that run at once, pauses, streaming, a shared database",
)
