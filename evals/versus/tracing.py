"""The mini tracer beside MLflow: the multi-hop graph on each side, traced by each side's automatic instrumentation."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda

from evals.versus.bridge import on_the_minis
from evals.versus.multihop import ASKED, find
from evals.versus.multihop_on_minis import MultiHop
from evals.versus.pairs import Check, Pair, Side, Work
from graphs.multihop import build
from kit import tracking
from kit.mini.tracing import Span, Tracer

CALLS = ("CHAT_MODEL", "RETRIEVER")
QUESTIONS = [row.question for row in ASKED[:3]]
HOPS = 3


class Passages(BaseRetriever):
    def _get_relevant_documents(self, query: str, **options: Any) -> list[Document]:
        return [Document(passage) for passage in find(query, skip=options["skip"])]


def checks(folder: Path) -> Iterator[Check]:
    with _tracked(folder), on_the_minis():
        real = [_real_trace(question) for question in QUESTIONS]
    tracer = Tracer()
    program = MultiHop(tracer.trace(find, "Passages", "RETRIEVER"), HOPS)
    with on_the_minis(), tracer.autolog():
        for question in QUESTIONS:
            program.forward(question)

    mini_tree, real_tree = ([_outline(root) for root in roots] for roots in (tracer.traces, real))
    yield Check("Same tree of nodes, model calls and retrievals", mini_tree, real_tree, "traces")
    mini_totals, real_totals = ([root.totals()[:3] for root in roots] for roots in (tracer.traces, real))
    yield Check("Same calls, input tokens and output tokens", mini_totals, real_totals, "traces")


def _real_trace(question: str) -> Span:
    """What MLflow stored, read back into the mini's shape."""

    def retrieve(query: str, skip: Any = ()) -> list[str]:
        return [found.page_content for found in Passages().invoke(query, skip=skip)]

    with tracking.row_trace("question", question, {}) as row:
        build(retrieve, hops=HOPS).invoke({"question": question})
    stored: Any = tracking.read_trace(str(row.id))
    spans: dict[str | None, Span] = {None: Span("", "")}
    for each in sorted(stored.data.spans, key=lambda span: span.start_time_ns):
        # A reply from the cache was not billed, and keeps its tokens under another name.
        used = each.get_attribute("mlflow.chat.tokenUsage") or each.get_attribute("kit.replayed") or {}
        span = spans[each.span_id] = Span(each.get_attribute("model") or each.name, each.span_type)
        span.input_tokens, span.output_tokens = used.get("input_tokens", 0), used.get("output_tokens", 0)
        spans[each.parent_id].children.append(span)
    return spans[None].children[0].children[0]


def _outline(graph: Span) -> list[Any]:
    """Each node with the calls under it. Wrappers in between, and routers, are each framework's own affair."""
    return [
        (node.name, [(span.kind, span.name, span.input_tokens) for span in node.walk() if span.kind in CALLS])
        for node in graph.children
    ]


@contextmanager
def _tracked(folder: Path) -> Iterator[None]:
    tracking.track(folder, experiment="versus")
    try:
        yield
    finally:
        tracking.untrack()


@contextmanager
def _mini_spans(folder: Path) -> Iterator[Work]:
    tracer = Tracer()
    step = tracer.trace(lambda n: n)
    yield tracer.trace(lambda steps: [step(n) for n in range(steps)])


@contextmanager
def _real_spans(folder: Path) -> Iterator[Work]:
    step: Any = RunnableLambda(lambda n: n)
    run: Any = RunnableLambda(lambda steps: [step.invoke(n) for n in range(steps)])

    def work(steps: int) -> None:
        run.invoke(steps)
        tracking.flush()

    with _tracked(folder):
        yield work


PAIR = Pair(
    "MLflow",
    checks,
    Side(["kit.mini.tracing"], "import kit.mini.tracing", _mini_spans),
    Side(["mlflow"], "from mlflow import MlflowClient", _real_spans),
    step="A span (the real one is stored)",
    only_real="Storage, search, a UI, feedback and judges, runs and artifacts, spans across threads and processes",
)
