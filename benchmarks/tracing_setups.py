"""One way of evaluating with traces, measured in a process of its own. `benchmarks.tracing` runs these."""

import json
import os
import resource
import sqlite3
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict

import dspy
import psutil
from dspy import lm15
from langgraph.graph import START, StateGraph

import kit

WORKERS = 64
DATABASE = Path("mlruns/mlflow.db")
PASSAGE = "The company was founded in a small harbour town and makes instruments for measuring tides. " * 4

Evaluate = Callable[[list[dspy.Example]], object]


class SimulatedModel:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def complete(self, request: lm15.Request) -> lm15.Response:
        time.sleep(self.seconds)
        message = lm15.Message.assistant([lm15.TextPart("<text>\nthe harbour town\n</text>")])
        return lm15.Response(None, request.model, message, "stop", lm15.Usage(input_tokens=200, output_tokens=8))


class State(TypedDict, total=False):
    question: str
    passages: list[str]
    text: str


def search(state: State) -> State:
    return {"passages": [*state.get("passages", []), PASSAGE]}


def model_step(instructions: str) -> Callable[..., State]:
    predict = dspy.Predict(dspy.make_signature("question, passages: list[str] -> text", instructions))
    return lambda state: {"text": predict(question=state["question"], passages=state.get("passages", [])).text}


STEPS: list[Any] = [
    ("first_query", model_step("Write a search query.")),
    ("first_search", search),
    ("second_query", model_step("Write the next search query.")),
    ("second_search", search),
    ("answer", model_step("Answer the question.")),
]
graph = StateGraph(State).add_sequence(STEPS).add_edge(START, "first_query").compile()


def metric(example: dspy.Example, prediction: Any, trace: Any = None) -> bool:
    return bool(example.text == prediction["text"])


def kit_untraced() -> Evaluate:
    return lambda rows: kit.evaluate(graph, metric, rows, workers=WORKERS)


def kit_traced() -> Evaluate:
    kit.track()
    return kit_untraced()


def kit_invoke() -> Evaluate:
    kit.track()
    return _in_a_pool(lambda row: graph.invoke({"question": row.question}))


def stock_invoke() -> Evaluate:
    _autolog()
    return _in_a_pool(lambda row: graph.invoke({"question": row.question}))


def hand_tuned() -> Evaluate:
    os.environ["MLFLOW_ASYNC_TRACE_LOGGING_MAX_SPAN_BATCH_SIZE"] = "512"
    os.environ["MLFLOW_ASYNC_TRACE_LOGGING_MAX_WORKERS"] = "1"
    mlflow = _autolog()
    with closing(sqlite3.connect(DATABASE)) as database:
        database.execute("PRAGMA journal_mode = WAL")

    def score(row: dspy.Example) -> None:
        with mlflow.start_span("row") as span:
            value = metric(row, graph.invoke({"question": row.question}))
            mlflow.log_feedback(trace_id=span.trace_id, name="score", value=value)

    return _in_a_pool(score)


def dspy_evaluate() -> Evaluate:
    class Program(dspy.Module):
        def forward(self, question: str) -> dspy.Prediction:
            return dspy.Prediction(**graph.invoke({"question": question}))

    _autolog()
    return lambda rows: dspy.Evaluate(devset=rows, metric=metric, num_threads=WORKERS)(Program())


def genai_evaluate() -> Evaluate:
    os.environ["MLFLOW_GENAI_EVAL_MAX_WORKERS"] = str(WORKERS)
    mlflow = _autolog()
    score = mlflow.genai.scorer(lambda outputs, expectations: outputs["text"] == expectations["text"], name="score")
    return lambda rows: mlflow.genai.evaluate(
        [{"inputs": {"question": row.question}, "expectations": {"text": row.text}} for row in rows],
        predict_fn=lambda question: graph.invoke({"question": question}),
        scorers=[score],
    )


def _autolog() -> Any:
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{DATABASE}")
    mlflow.set_experiment("benchmark")
    mlflow.dspy.autolog()
    mlflow.langchain.autolog()
    return mlflow


def _in_a_pool(work: Callable[[dspy.Example], object]) -> Evaluate:
    def evaluate(rows: list[dspy.Example]) -> None:
        with ThreadPoolExecutor(WORKERS) as pool:
            for _ in pool.map(work, rows):
                pass

    return evaluate


def measure(setup: str, count: int, seconds: float, flush: bool) -> dict[str, float]:
    dspy.configure(lm=dspy.LM("simulated", engine=SimulatedModel(seconds), cache=False))
    evaluate = globals()[setup]()

    def run(questions: list[str], flush: bool) -> None:
        evaluate([dspy.Example(question=text, text="the harbour town").with_inputs("question") for text in questions])
        if flush and "mlflow" in sys.modules:
            sys.modules["mlflow"].flush_trace_async_logging()

    run(["Warm up?", "Warm up again?"], flush=True)  # Imports that happen on first use are no cost of a row.
    started, wall, cpu = time.time_ns(), time.perf_counter(), time.process_time()
    run([f"Where was company {number} founded?" for number in range(count)], flush)
    return {
        "started": started,
        "rows_per_second": count / (time.perf_counter() - wall),
        "cpu_ms": 1000 * (time.process_time() - cpu) / count,
        "other_cpu_ms": 1000 * sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children()) / count,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(measure(*json.loads(sys.argv[1]))))
