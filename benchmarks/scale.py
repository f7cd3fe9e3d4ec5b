"""How CPU time grows when an input is ten times its usual size, with a simulated model.

python -m benchmarks.scale
"""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import dspy
import mlflow
from langgraph.graph import START, StateGraph

import kit
from benchmarks import overhead
from benchmarks.overhead import State, build
from kit import tracking
from kit.testing import scripted_lm


def cpu(work: Callable[[], Any]) -> float:
    gc.collect()  # Or one step would pay for the garbage of those before it.
    return overhead.cpu(work)


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> bool:
    return prediction.text == example.label


def async_graph() -> Any:
    predictor = dspy.Predict("text -> rewritten")

    async def rewrite(state: State) -> State:
        return {"text": (await predictor.acall(text=state["text"])).rewritten}

    return StateGraph(State).add_node(rewrite).add_edge(START, "rewrite").compile()


def measure(times: int) -> Iterator[tuple[str, float]]:
    write_rows("rows.csv", range(1000 * times))
    yield "Read 1,000 rows of CSV", cpu(lambda: kit.examples("rows.csv", inputs="text"))
    rows, reports = kit.examples("rows.csv", inputs="text"), []
    for kind, graph in (("a sync", build(1)[0]), ("an async", async_graph())):
        yield f"Evaluate 1,000 rows on {kind} graph", cpu(lambda: reports.append(kit.evaluate(graph, metric, rows)))  # noqa: B023
    yield "Save a report of 1,000 rows", cpu(lambda: reports[0].save("report.json"))
    yield "Read it and compare", cpu(lambda: kit.compare("report.json", reports[1]))
    long = build(5 * times)[0]
    splits: dict[str, Any] = {"train": rows[:12], "val": rows[12:24], "test": rows[24:36]}
    yield "Compile a graph of 5 nodes", cpu(lambda: kit.compile(long, metric, **splits, on_estimate=str))

    kit.track()
    yield "Write 5,000 traces", cpu(lambda: write_traces(5000 * times))
    tracking.untrack()
    yield "Open that store", cpu(kit.track)
    yield "Evaluate 100 rows into it", cpu(lambda: kit.evaluate(build(1)[0], metric, rows[:100])) + cpu(tracking.flush)
    yield "List its latest 100 traces", cpu(lambda: mlflow.search_traces(max_results=100, return_type="list"))
    tracking.untrack()


def write_rows(path: str, numbers: range) -> None:
    Path(path).write_text("text,label\n" + "".join(f"row {n},{'ab'[n % 2]}\n" for n in numbers))


def write_traces(count: int) -> None:
    for number in range(count):
        with tracking.row_trace("row", {"text": f"row {number}"}, {}) as trace:
            trace.finish({"text": "b"}, {"score": 1.0})
    tracking.flush()


def in_a_new_folder(times: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return dict(measure(times))


def main() -> None:
    dspy.configure(lm=scripted_lm({"rewritten": "b"}, record=False))
    in_a_new_folder(1)  # Imports and first-use costs belong to neither size.
    usual, large = in_a_new_folder(1), in_a_new_folder(10)
    print("| Work at its usual size | CPU seconds | At ten times the size | Growth |\n| --- | --- | --- | --- |")
    for work, seconds in usual.items():
        print(f"| {work} | {seconds:.2f} | {large[work]:.2f} | {large[work] / seconds:.1f}x |")


if __name__ == "__main__":
    main()
