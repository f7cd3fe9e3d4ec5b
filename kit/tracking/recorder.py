"""Opens and closes spans, finds each one's parent, and hands finished traces to the writer.

Three kinds of span share one tree: DSPy's (held in a context variable), LangChain's (found through the running
config) and those that users make with MLflow's own API (held in MLflow's context).
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from mlflow.entities import LiveSpan

from kit.tracking import private
from kit.tracking.context import current_run
from kit.tracking.documents import Snapshot
from kit.tracking.spans import Span, Trace

current_span: ContextVar[Span | None] = ContextVar("kit_span", default=None)


class Recorder:
    def __init__(self, submit: Callable[[Snapshot], None]) -> None:
        self._submit = submit
        self.langchain_runs: dict[UUID, Span] = {}
        self._shared: dict[int, Trace] = {}

    def innermost(self, langchain_run: UUID | None = None) -> Span | None:
        """The open span that the calling code runs in. Of the spans that enclose it, that is the last one started."""
        if langchain_run is None:
            callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
            langchain_run = getattr(callbacks, "parent_run_id", None)
        run = self.langchain_runs.get(langchain_run) if langchain_run else None
        best = None
        for span in (run, current_span.get(), self._user_span()):
            while span and span.end:
                span = span.parent
            if span and (best is None or span.order > best.order):
                best = span
        return best

    def start(self, name: str, kind: str, parent: Span | None) -> Span | None:
        """A new span, or None where tracing is off."""
        if private.silenced():
            return None
        if parent:
            with parent.trace.lock:
                if parent.trace.open_spans:
                    return _add(Span(parent.trace, parent, name, kind))
        if private.disabled():
            return None
        trace, remote_parent = private.new_trace(name)
        trace.run = current_run.get()
        root = Span(trace, None, name, kind)
        root.parent_id = remote_parent
        return _add(root)

    def end(self, span: Span) -> None:
        if span.end:
            return
        if span.live or private.has_span_processors():
            private.close_twin(span, self.share(span))
        span.end = time.time_ns()
        self._ended(span)

    def share(self, span: Span) -> LiveSpan:
        """The span as MLflow's API shows it. Made on demand, so only code that uses that API pays for it."""
        with span.trace.lock:
            self._shared[span.trace.number] = span.trace
            span.live = span.live or private.open_twin(span)
            return span.live

    def user_span_started(self, live: LiveSpan) -> None:
        number, span_id, parent_id = private.numbers(live)
        if not (trace := self._shared.get(number)):
            trace = self._shared[number] = private.adopt_trace(live)
            trace.run = current_run.get()
        with trace.lock:
            span = Span(trace, trace.spans.get(parent_id or 0), live.name, "UNKNOWN")
            span.id, span.parent_id, span.live = span_id, parent_id, live
            _add(span)

    def user_span_ended(self, number: int, span_id: int) -> None:
        if span := self._find(number, span_id):
            private.copy_user_span(span)
            self._ended(span)

    def end_abandoned_runs(self) -> None:
        """Close the runs that nobody will finish, such as a stream left half read when the program exits."""
        for span in reversed(list(self.langchain_runs.values())):
            span.set("kit.stopped", True)
            self.end(span)

    def _user_span(self) -> Span | None:
        return self._find(*private.current_numbers()) if self._shared else None

    def _find(self, number: int, span_id: int) -> Span | None:
        trace = self._shared.get(number)
        return trace.spans.get(span_id) if trace else None

    def _ended(self, span: Span) -> None:
        trace = span.trace
        with trace.lock:
            trace.open_spans -= 1
            complete = not trace.open_spans
            # A trace is written when its root ends, and again if a straggler ends later.
            if span.parent and not complete:
                return
            snapshot = Snapshot(trace, list(trace.spans.values()))
            if complete:
                trace.spans = {}
                if self._shared.pop(trace.number, None):
                    snapshot.prompts = private.forget_trace(trace)
        if trace.keep:
            private.announce(trace)
            self._submit(snapshot)


def _add(span: Span) -> Span:
    span.trace.spans[span.id] = span
    span.trace.open_spans += 1
    return span
