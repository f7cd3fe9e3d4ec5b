"""What the kit adds: CPU of a tuned graph against the same prompts set by hand, and the command's start-up.

python -m benchmarks.overhead
"""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise, product
from statistics import median
from typing import Any, TypedDict

import dspy
from langchain_core.messages import HumanMessage, SystemMessage
from langgraph.graph import START, StateGraph

import kit
from kit.bridge.chat_demos import Addition
from kit.testing import scripted_chat_model, scripted_lm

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


def dspy_graphs(nodes: int) -> tuple[Any, Any]:
    by_hand, predictors = build(nodes)
    set_prompts(predictors)
    program = kit.GraphProgram(build(nodes)[0]).discover([dspy.Example(text="a").with_inputs("text")])
    set_prompts(program.predictors())
    return by_hand, program.graph


def chat_graphs(nodes: int) -> tuple[Any, Any]:
    """By hand, each node sends the very messages that the tuned one does."""
    model = scripted_chat_model("b", record=False)

    def graph(start: list[Any]) -> Any:
        def node(state: State) -> State:
            return {"text": str(model.invoke([*start, HumanMessage(state["text"])]).text)}

        return StateGraph(State).add_sequence([(f"n{n}", node) for n in range(nodes)]).add_edge(START, "n0").compile()

    system = SystemMessage("Rewrite the text in the house style.")
    program = kit.GraphProgram(graph([system])).discover([dspy.Example(text="a").with_inputs("text")])
    for predictor in program.predictors():
        predictor.demos = [dspy.Example(request=f"plain {n}", reply=f"styled {n}") for n in range(4)]
    tuning = program.saved().call_sites[0].tuning
    return graph(Addition(tuning, (), None).added_to([system, HumanMessage("")], False)[:-1]), program.graph


def tuned_against_by_hand(graphs: tuple[Any, Any], runs: int, asynchronous: bool) -> tuple[float, float]:
    """The median ratio over alternating rounds, and the baseline's seconds a run."""
    by_hand, tuned = graphs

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
    for (library, graphs), nodes in product((("DSPy", dspy_graphs), ("LangChain", chat_graphs)), (5, 50)):
        for method in ("invoke", "ainvoke"):
            ratio, seconds = tuned_against_by_hand(graphs(nodes), 100 // nodes, method == "ainvoke")
            print(f"| {library}, {nodes} nodes, {method} | {seconds * 1e3:.1f} | {ratio - 1:+.1%} |")
    imports = wall("-c", "import dspy, langgraph.graph, mlflow")
    print(f"\n| Start-up | Seconds | Against importing the three libraries ({imports:.2f} s) |\n| --- | --- | --- |")
    for label, arguments in (("`kit --help`", ["--help"]), ("A usage error", ["eval"])):
        seconds = wall("-m", "kit", *arguments)
        print(f"| {label} | {seconds:.3f} | {imports / seconds:.0f}x quicker |")


if __name__ == "__main__":
    main()
