"""Agents, conversations, pools, cost and options through each interface, at the usual size and at ten times it.

python -m benchmarks.features [JOB ...]

The models are simulated and instant, so every second is the kit's or a library's. Only the command traces.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dspy
from langchain.agents import create_agent

import kit
from benchmarks.commands import command
from benchmarks.overhead import build
from kit.testing import scripted_chat_model, scripted_lm

ECHOED = kit.graders.exact_match("text", "label")


def texts(count: int, seed: int = 0) -> list[dspy.Example]:
    """Requests of twenty kinds, each with its own few words."""
    rng, kinds = random.Random(seed), [f"kind{number % 20}" for number in range(count)]
    said = (f"{kind}a{rng.randrange(9)} {kind}b{rng.randrange(9)} {rng.random()}" for kind in kinds)
    return kit.examples([{"text": text, "label": kind} for text, kind in zip(said, kinds, strict=True)], inputs="text")


def splits(train: int, val: int) -> dict[str, Any]:
    return {"train": texts(train), "val": texts(val, 1), "test": texts(20, 2)}


def agent() -> Any:
    def look_up(text: str) -> str:
        """Look a request up."""
        return "Found."

    def reply(prompt: Any) -> Any:
        last = prompt.messages[-1]
        return "Done." if last["role"] == "tool" else {"tool_calls": [{"name": "look_up", "args": {"text": "it"}}]}

    return create_agent(scripted_chat_model(reply, record=False), [look_up], system_prompt="Help.")


def agent_task(times: int) -> kit.Task:
    metric = kit.graders.tool_calls(["look_up"])
    return kit.Task(graph=agent(), metric=metric, test=texts(100 * times), real_tools=["look_up"])


def conversation_task(times: int) -> kit.Task:
    rows = kit.examples([{"turns": [row.text, "And?", "Thanks."]} for row in texts(30 * times)], inputs="turns")
    return replace(agent_task(1), test=rows, user="turns")


def pool_task(times: int) -> kit.Task:
    def copy_nearest(prompt: Any) -> dict[str, str]:
        return {"label": prompt.demos[-1]["label"] if prompt.demos else "?"}

    graph, lm = dspy.Predict("text -> label"), scripted_lm(copy_nearest, record=False)
    metric = kit.graders.exact_match("label")
    return kit.Task(graph=graph, metric=metric, lm=lm, embedder="lexical", **splits(1000 * times, 40))


def kind_of(prompt: Any) -> dict[str, str]:
    return {"rewritten": prompt.inputs["text"].partition("a")[0].partition("b")[0]}


def cost_task(times: int) -> kit.Task:
    large, small = (scripted_lm(kind_of, name=f"m{price}", price=(price, price), record=False) for price in (10, 1))
    options: dict[str, Any] = {"lm": large, "models": [large, small], "goal": "cost"}
    return kit.Task(graph=build(3)[0], metric=ECHOED, **options, **splits(20, 20 * times))


def options_task(times: int) -> kit.Task:
    def chain(steps: int = 1) -> Any:
        return build(steps)[0]

    lm = scripted_lm(lambda prompt: kind_of(prompt) if prompt.demos else {"rewritten": "?"}, record=False)
    return kit.Task(graph=chain, space={"steps": [1, 2, 3]}, metric=ECHOED, lm=lm, **splits(20, 20 * times))


JOBS: dict[str, tuple[str, Callable[[int], kit.Task]]] = {
    "agent": ("Evaluate an agent on 100 rows", agent_task),
    "conversations": ("Evaluate 30 conversations", conversation_task),
    "pool": ("Compile with a pool of 1,000", pool_task),
    "cost": ("Compile for cost on 20 rows", cost_task),
    "options": ("Compile three shapes on 20 rows", options_task),
}


def in_python(task: kit.Task, is_async: bool) -> None:
    run: Any
    if task.train:
        search = {name: getattr(task, name) for name in ("train", "val", "test", "models", "goal", "space")}
        run = partial(kit.acompile if is_async else kit.compile, on_estimate=str, **search)
    else:
        run = partial(kit.aevaluate if is_async else kit.evaluate, examples=task.split("test") or [])
    with dspy.context(lm=task.lm):
        result = run(task.graph, task.metric, **task.options)
        if is_async:
            asyncio.run(result)


def seconds(job: str, times: int) -> list[float]:
    taken, task = [], JOBS[job][1](times)
    for is_async in (False, True):
        started = time.perf_counter()
        in_python(task, is_async)
        taken.append(time.perf_counter() - started)
    Path("job.py").write_text(f"from benchmarks.features import JOBS\ntask = JOBS[{job!r}][1]({times})\n")
    return [*taken, command(f"compile job.py --out {job}{times}.json" if task.train else "eval job.py")[0]]


def main(jobs: list[str]) -> None:
    print("| Seconds, and the growth at ten times the rows | Python | Async | Command |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for job in jobs or JOBS:
            in_python(JOBS[job][1](1), is_async=False)  # Imports belong to neither size.
            pairs = zip(seconds(job, 1), seconds(job, 10), strict=True)
            cells = " | ".join(f"{usual:.1f} ({large / usual:.1f}x)" for usual, large in pairs)
            print(f"| {JOBS[job][0]} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
