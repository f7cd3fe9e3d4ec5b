"""Rows a second on one worker and on four, and the cost of a row: python -m benchmarks.workers --temporal ADDRESS

The model is simulated and only sleeps, so the figure shows how full the slots are kept and not how fast the cores are.
With --rows N, it instead sends N rows with long prompts to one worker and reports the largest history.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict

import dspy
import psutil
from langgraph.graph import START, StateGraph

import kit
from kit.temporal import Fleet, connect
from kit.testing import scripted_lm

SLOTS, ROUNDS, CALLS, SECONDS_A_CALL = 2, 10, 2, 1.5
COST_ROWS, DEMO_CHARACTERS, QUESTION_CHARACTERS = 200, 100_000, 4_000


class State(TypedDict, total=False):
    question: str
    topic: str
    answer: str


def make_task(rows: int, delay: float) -> kit.Task:
    builder = StateGraph(State).add_node("pick", kit.node(dspy.Predict("question -> topic")))
    builder.add_node("respond", kit.node(dspy.Predict("topic -> answer")))
    questions = ({"question": random.Random(n).randbytes(QUESTION_CHARACTERS // 2).hex()} for n in range(rows))
    return kit.Task(
        graph=builder.add_edge(START, "pick").add_edge("pick", "respond").compile(),
        metric=lambda example, prediction: prediction.answer == "yes",
        test=kit.examples(questions, inputs="question"),
        lm=scripted_lm({"topic": "any", "answer": "yes"}, delay=delay, record=False),
    )


class Bench:
    """A task in a folder of its own, and worker processes for it."""

    def __init__(self, address: str, stack: ExitStack, rows: int, delay: float) -> None:
        self.address, self._stack = address, stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.script = self._folder / f"bench_{os.getpid()}_{rows}.py"
        self.script.write_text(f"from benchmarks.workers import make_task\ntask = make_task({rows}, {delay})\n")
        self.task: Any = make_task(rows, delay)
        self.workers: list[psutil.Process] = []
        dspy.configure(lm=self.task.lm)

    def add_workers(self, count: int, slots: int) -> None:
        command = [sys.executable, "-m", "kit", "worker", self.script.name, "--temporal", self.address]
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
        for _ in range(count):
            worker = subprocess.Popen(
                [*command, "--slots", str(slots)], cwd=self._folder, env=environment, stderr=subprocess.PIPE, text=True
            )
            self._stack.callback(worker.wait)
            self._stack.callback(worker.kill)
            assert worker.stderr and any("slots" in line for line in worker.stderr), "A worker did not start."
            self.workers.append(psutil.Process(worker.pid))

    def fleet(self) -> Fleet:
        return Fleet(self.address, str(self.script), self.task)

    def seconds_for(self, rows: int, program: Any = None, budget: kit.Budget | None = None) -> float:
        started = time.perf_counter()
        report = kit.evaluate(program or self.task.graph, self.task.metric, self.task.test[:rows], budget=budget)
        assert report.complete and report.score == 1 and report.usage.calls == CALLS * rows, report
        return time.perf_counter() - started


@contextmanager
def cpu_seconds(processes: dict[str, list[psutil.Process]]) -> Iterator[dict[str, float]]:
    def now() -> dict[str, float]:
        return {name: sum(sum(each.cpu_times()[:2]) for each in group) for name, group in processes.items()}

    before = now()
    used: dict[str, float] = {}
    yield used
    used |= {name: seconds - before[name] for name, seconds in now().items()}


def scaling(address: str) -> None:
    print(
        "| Workers | Slots | Rows | Rows/s | Of the ideal | Against one worker |\n| --- | --- | --- | --- | --- | --- |"
    )
    with ExitStack() as stack:
        bench, rates = Bench(address, stack, 4 * SLOTS * ROUNDS, SECONDS_A_CALL), []
        for workers in (1, 4):
            bench.add_workers(workers - len(bench.workers), SLOTS)
            slots, rows = workers * SLOTS, workers * SLOTS * ROUNDS
            with bench.fleet():
                bench.seconds_for(slots)  # A process's first row pays for imports.
                rates.append(rows / bench.seconds_for(rows))
            share = rates[-1] * CALLS * SECONDS_A_CALL / slots
            print(f"| {workers} | {slots} | {rows} | {rates[-1]:.2f} | {share:.0%} | {rates[-1] / rates[0]:.2f}x |")


def cost(address: str, server: list[psutil.Process]) -> None:
    print("\n| CPU ms a row | Caller | Worker | Server |\n| --- | --- | --- | --- |")
    with ExitStack() as stack:
        bench = Bench(address, stack, COST_ROWS, 0)
        bench.add_workers(1, 8)
        processes = {"caller": [psutil.Process()], "worker": bench.workers, "server": server}
        bench.seconds_for(8)
        with cpu_seconds(processes) as used:
            bench.seconds_for(COST_ROWS)
        print(f"| In one process | {1e3 * used['caller'] / COST_ROWS:.1f} | | |")
        with bench.fleet():
            bench.seconds_for(8)
            for name, budget in (("On a worker", None), ("On a worker, under a budget", kit.Budget(calls=10**6))):
                with cpu_seconds(processes) as used:
                    bench.seconds_for(COST_ROWS, budget=budget)
                cells = (f"{1e3 * seconds / COST_ROWS:.1f}" if processes[who] else "" for who, seconds in used.items())
                print(f"| {name} | {' | '.join(cells)} |")


def scale(address: str, rows: int) -> None:
    with ExitStack() as stack:
        bench = Bench(address, stack, rows, 0)
        bench.add_workers(1, 8)
        program = kit.GraphProgram(bench.task.graph).discover(bench.task.test[:1])
        demo = dspy.Example(question=random.Random(-1).randbytes(DEMO_CHARACTERS // 2).hex(), topic="any")
        program.predictors()[0].demos = [demo]
        with bench.fleet() as fleet:
            seconds = bench.seconds_for(rows, program)
    events, size = asyncio.run(largest_history(address, fleet.queue))
    print(
        "| Rows | Characters a prompt | Rows/s | Most events in a history | Most bytes |", "| --- " * 5 + "|", sep="\n"
    )
    print(f"| {rows:,} | {DEMO_CHARACTERS + QUESTION_CHARACTERS:,} | {rows / seconds:.0f} | {events} | {size:,} |")


async def largest_history(address: str, queue: str) -> tuple[int, int]:
    runs = [run.raw_info async for run in (await connect(address)).list_workflows(f"TaskQueue = '{queue}'")]
    return max(run.history_length for run in runs), max(run.history_size_bytes for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temporal", metavar="ADDRESS", required=True)
    parser.add_argument("--server-pid", type=int, metavar="PID", help="also time the server, if it is on this machine")
    parser.add_argument("--rows", type=int, metavar="N")
    args = parser.parse_args()
    if args.rows:
        scale(args.temporal, args.rows)
    else:
        scaling(args.temporal)
        cost(args.temporal, [psutil.Process(args.server_pid)] if args.server_pid else [])


if __name__ == "__main__":
    main()
