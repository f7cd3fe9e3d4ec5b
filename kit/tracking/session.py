"""Turning tracking on and off for the process."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kit.tracking import context
from kit.tracking.location import DEFAULT_FOLDER
from kit.tracking.patching import MLFLOW_DEFAULTS, environment_defaults, redacted_logs
from kit.tracking.spans import reseed_ids

_switching = threading.RLock()


class Session:
    """Everything that `track` sets up. `close` leaves the process as it was."""

    def __init__(self, directory: Path, uri: str | None, experiment: str | None) -> None:
        self.request = (directory, uri, experiment)
        with ExitStack() as stack:
            stack.enter_context(environment_defaults(MLFLOW_DEFAULTS))
            from kit.tracking import dspy_spans, langchain_spans, private, recorder, stores, writer

            stack.enter_context(redacted_logs("dspy", "mlflow"))
            private.stop_telemetry_if_disabled()
            self.stores = stores.Stores(directory, uri, experiment)
            self.writer = writer.Writer(self.stores.write_traces)
            self.recorder = recorder.Recorder(self.writer.submit)
            chosen = self.stores.chosen
            stack.enter_context(private.activated(chosen.uri, chosen.experiment.experiment_id))
            stack.enter_context(private.connected(self.recorder, self.writer.flush))
            stack.enter_context(dspy_spans.recording(self.recorder))
            stack.enter_context(langchain_spans.recording(self.recorder))
            stack.callback(self._drain)
            stack.callback(atexit.unregister, atexit.register(self._drain))
            self.close = stack.pop_all().close
        if hasattr(os, "register_at_fork"):
            restart = weakref.WeakMethod(self._restart_in_child)
            os.register_at_fork(after_in_child=lambda: (method := restart()) and method())

    def _drain(self) -> None:
        self.recorder.end_abandoned_runs()
        self.writer.flush()

    def _restart_in_child(self) -> None:
        reseed_ids()
        self.writer.reset()
        self.recorder.langchain_runs.clear()


def track(directory: str | os.PathLike[str] = DEFAULT_FOLDER, experiment: str | None = None) -> None:
    """Trace every DSPy, LangChain and LangGraph call in this process, and record the kit's runs, in MLflow.

    They go to a SQLite store in `directory`, or to `MLFLOW_TRACKING_URI` when that is set. The experiment is named
    after the working folder unless given. It becomes MLflow's active experiment.
    """
    request = (Path(directory).expanduser().resolve(), os.environ.get("MLFLOW_TRACKING_URI") or None, experiment)
    with _switching:
        if context.session and context.session.request == request:
            return
        untrack()
        context.session = Session(*request)


def untrack() -> None:
    """Store what is waiting and undo `track`."""
    with _switching:
        session, context.session = context.session, None
        if session:
            session.close()


def is_tracking() -> bool:
    return context.session is not None


def flush() -> None:
    """Return once every finished trace is in the store."""
    if session := context.session:
        session.writer.flush()


@contextmanager
def untraced() -> Iterator[None]:
    """Record no spans in this context. Other threads and tasks are still traced."""
    if not context.session:
        yield
        return
    import mlflow

    with mlflow.tracing.context(enabled=False):
        yield
