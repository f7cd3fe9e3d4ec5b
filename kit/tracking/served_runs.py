"""What a graph was asked and what it answered, read from the spans of its trace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kit.tracking.production import session_of

if TYPE_CHECKING:
    from mlflow.entities import Span, Trace

ROW_MARK = "kit_row"  # In the metadata of a graph that runs as a row, for traces that have no tags of the kit's.
_COMMAND = {"graph", "update", "resume", "goto"}
_UNFINISHED = {"GraphInterrupt", "NodeInterrupt", "GeneratorExit", "CancelledError"}


class Unusable(Exception):
    """Why a trace makes no row, as it reads after a count."""


@dataclass(frozen=True)
class ServedRun:
    inputs: Any
    state: Mapping[str, Any]  # What its first node read: the inputs, and what the thread held.
    outputs: Any  # None if it failed, paused or was stopped.
    thread: str | None
    spans: set[str]  # The ids of those that stand for the whole run.
    answers: list[Any] = field(default_factory=list)  # To its pauses, in order.

    @property
    def is_resumed(self) -> bool:
        return not self.inputs or (isinstance(self.inputs, Mapping) and self.inputs.keys() == _COMMAND)


def served_run(trace: Trace, earlier: Iterable[Trace]) -> ServedRun:
    """A resumed run is joined to its start, from the `earlier` traces of its thread, newest first."""
    run, rest, answers = _run_in(trace), iter(earlier), list[Any]()
    start = run
    while start.is_resumed:
        command = start.inputs or {}
        if command.get("update") or command.get("goto"):
            raise Unusable("were steered by a Command")
        answers[:0] = _answers(command.get("resume"))
        if (before := next(rest, None)) is None or not _leads_to(previous := _run_in(before), start):
            raise Unusable("have no input, or resume a run whose start is not stored")
        start = previous
    return replace(run, inputs=start.inputs, state=start.state, answers=answers)


def _leads_to(earlier: ServedRun, later: ServedRun) -> bool:
    """The trace before may be of another run: one can be missing, and a session can hold several threads."""

    def said(run: ServedRun) -> list[Any]:
        messages = run.state.get("messages")
        return [m.get("content") for m in messages if isinstance(m, Mapping)] if isinstance(messages, list) else []

    if earlier.outputs is not None and (later.inputs or {}).get("resume") is not None:
        return False  # It ended, so it asked nothing. A run that stopped at a breakpoint looks ended too.
    return not (said(earlier) and said(later)) or said(earlier)[-1] in said(later)


def _run_in(trace: Trace) -> ServedRun:
    spans = sorted(trace.data.spans, key=lambda span: span.start_time_ns)
    if not (root := next((span for span in spans if span.parent_id is None), None)):
        raise Unusable("are incomplete")
    by_id = {span.span_id: span for span in spans}
    nodes = [span for span in spans if "langgraph_node" in _metadata(span)]
    inner = {span.span_id for span in nodes}
    # The app's own traced function may stand above the graph. With no graph, the root is the program.
    graphs = {span.parent_id for span in nodes if inner.isdisjoint(_above(span, by_id))}
    if len(graphs) > 1:
        raise Unusable("ran several graphs")
    graph = by_id.get(next(iter(graphs), None) or "", root)
    if ROW_MARK in _metadata(graph) or root.get_attribute("kit.row"):
        raise Unusable("are from evaluations")
    own = [span for span in nodes if span.parent_id == graph.span_id]
    first = next((span for span in own if span.name != "__start__"), None)
    is_state = first and isinstance(first.inputs, Mapping) and "__pregel_push" not in str(_metadata(first))
    finished = graph.status.status_code != "ERROR" and not any(map(_is_unfinished, [graph, *own]))
    thread = session_of(trace.info) or _metadata(graph).get("thread_id")
    return ServedRun(
        graph.inputs,
        first.inputs if first and is_state else {},
        graph.outputs if finished else None,
        None if thread is None else str(thread),
        {graph.span_id, *_above(graph, by_id)},
    )


def _above(span: Span, by_id: Mapping[str, Span]) -> list[str]:
    parent = by_id.get(span.parent_id or "")
    return [parent.span_id, *_above(parent, by_id)] if parent else []


def _metadata(span: Span) -> Mapping[str, Any]:
    return found if isinstance(found := span.get_attribute("metadata"), Mapping) else {}


def _is_unfinished(span: Span) -> bool:
    raised = {(event.attributes or {}).get("exception.type") for event in span.events}
    is_stopped = span.get_attribute("kit.stopped") and span.outputs is None  # With outputs, it jumped to its parent.
    return bool(raised & _UNFINISHED or span.get_attribute("kit.paused") or is_stopped)


def _answers(resume: Any) -> list[Any]:
    """LangGraph takes one answer, or several by the ids of their pauses."""
    by_ids = isinstance(resume, Mapping) and resume and all(len(key) == 32 and key.isalnum() for key in resume)
    return list(resume.values()) if by_ids else [] if resume is None else [resume]
