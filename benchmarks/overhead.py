"""What the kit adds: CPU of a tuned graph against the same prompts set by hand, and the command's start-up.

python -m benchmarks.overhead
"""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any, TypedDict

import dspy
from langgraph.graph import START, StateGraph

import kit
from kit.testing import scripted_lm

ROUNDS = 31


class State(TypedDict):
    text: str


def build(nodes: int) -> tuple[Any, list[dspy.Predict]]:
    predictors = [dspy.Predict("text -> rewritten") for _ in range(nodes)]
    builder = StateGraph(State)
    for index, predictor in enumerate(predictors):
        builder.add_node(f"n{index}", kit.node(predictor, outputs={"rewritten": "text"}))
    for source, target in pairwise([START, *builder.nodes]):
        builder.add_edge(source, target)
    return builder.compile(), predictors


def set_prompts(predictors: list[dspy.Predict]) -> None:
    for index, predictor in enumerate(predictors):
        predictor.signature = predictor.signature.with_instructions(f"Rewrite the text in style {index}.")
        predictor.demos = [dspy.Example(text=f"plain {n}", rewritten=f"styled {n}") for n in range(4)]


def cpu(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def tuned_against_by_hand(nodes: int, asynchronous: bool) -> tuple[float, float]:
    """The median ratio over alternating rounds, and the baseline's seconds a run."""
    by_hand, predictors = build(nodes)
    set_prompts(predictors)
    program = kit.GraphProgram(build(nodes)[0]).discover([dspy.Example(text="a").with_inputs("text")])
    set_prompts(program.predictors())
    tuned, runs = program.graph, 100 // nodes

    async def awaited(graph: Any) -> None:
        for _ in range(runs):
            await graph.ainvoke({"text": "a"})

    def timed(graph: Any) -> float:
        if asynchronous:
            return cpu(lambda: asyncio.run(awaited(graph)))
        return cpu(lambda: [graph.invoke({"text": "a"}) for _ in range(runs)])

    pairs = [(timed(by_hand), timed(tuned)) for _ in range(ROUNDS)]
    return median(ours / theirs for theirs, ours in pairs), median(theirs for theirs, _ in pairs) / runs


def wall(*arguments: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def main() -> None:
    dspy.configure(lm=scripted_lm({"rewritten": "b"}, record=False), disable_history=True)
    print("| Graph (simulated model) | By hand, ms of CPU a run | Tuned graph |\n| --- | --- | --- |")
    for nodes in (5, 50):
        for asynchronous in (False, True):
            ratio, seconds = tuned_against_by_hand(nodes, asynchronous)
            print(
                f"| {nodes} nodes, {'ainvoke' if asynchronous else 'invoke'} | {seconds * 1e3:.1f} | {ratio - 1:+.1%} |"
            )
    imports = wall("-c", "import dspy, langgraph.graph, mlflow")
    print(f"\n| Start-up | Seconds | Against importing the three libraries ({imports:.2f} s) |\n| --- | --- | --- |")
    for label, arguments in (("`kit --help`", ["--help"]), ("A usage error", ["eval"])):
        seconds = wall("-m", "kit", *arguments)
        print(f"| {label} | {seconds:.3f} | {imports / seconds:.0f}x quicker |")


if __name__ == "__main__":
    main()
