"""Turning tracking on and off for the process."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kit.tracking import environment
from kit.tracking.location import DEFAULT_FOLDER

if TYPE_CHECKING:
    from kit.tracking.stores import Store

_switching = threading.RLock()
_session: Session | None = None


class Session:
    """Everything that `track` sets up, and `close` undoes."""

    def __init__(self, directory: Path, uri: str | None, experiment: str | None) -> None:
        self.request = (directory, uri, experiment)
        with ExitStack() as stack:
            stack.enter_context(environment.environment_defaults(environment.MLFLOW_DEFAULTS))
            stack.enter_context(environment.environment_defaults(environment.TRACING_DEFAULTS))
            from kit.tracking import autolog, exporter, private, stores, writer

            stack.enter_context(environment.redacted_logs("dspy", "mlflow"))
            self.stores = stores.Stores(directory, uri, experiment)
            stack.enter_context(_activated(self.stores.chosen))
            self.writer = writer.Writer()
            stack.callback(self.writer.close)
            stack.callback(private.OnFlush(self.writer.flush).shutdown)
            self.exporter = exporter.Exporter(self.stores, self.writer)
            stack.callback(self.exporter.close)
            self.prepare = stack.enter_context(autolog.autologging(self.exporter)).prepare
            stack.callback(atexit.unregister, atexit.register(self._drain))
            self.close = stack.pop_all().close
        _watch_forks()

    def _drain(self) -> None:
        self.exporter.end_abandoned_runs()
        self.writer.close()


@contextmanager
def _activated(store: Store) -> Iterator[None]:
    """Make this MLflow's tracking URI and active experiment."""
    import mlflow

    from kit.tracking import private

    def switch(uri: str | None, experiment_id: str | None) -> None:
        processors = private.span_processors()  # The user's, which a change of store would drop.
        with environment.variables_kept("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):
            mlflow.set_tracking_uri(uri)  # type: ignore[arg-type]
            if experiment_id:
                mlflow.set_experiment(experiment_id=experiment_id)
        mlflow.tracing.configure(span_processors=processors)

    switch(store.uri, store.experiment_id)
    try:
        yield
    finally:
        if mlflow.get_tracking_uri() == store.uri and not store.is_down():
            with suppress(mlflow.MlflowException):  # The default experiment, which every store has.
                switch(store.uri, "0")
        switch(None, None)


@cache
def _watch_forks() -> None:
    from opentelemetry.trace import INVALID_SPAN

    from kit.tracking import private

    held = ExitStack()

    def before() -> None:
        if session := _session:  # No write is half done, and no other thread is inside MLflow's record of traces.
            session.writer.writing.acquire()
            held.callback(session.writer.writing.release)
            held.enter_context(private.open_traces().get_trace(""))

    def in_child() -> None:
        held.close()
        if _session:
            _session.writer.reset()
            _session.exporter.reset()
            private.make_current(INVALID_SPAN)  # The parent's span never ends here.

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=lambda: held.pop_all().close(), after_in_child=in_child)


def current_session() -> Session | None:
    return _session


def track(directory: str | os.PathLike[str] = DEFAULT_FOLDER, experiment: str | None = None) -> None:
    """Trace every DSPy, LangChain and LangGraph call in this process, and record the kit's runs, in MLflow.

    They go to a SQLite store in `directory`, or to `MLFLOW_TRACKING_URI` when that is set. The experiment is named
    after the working folder unless given. It becomes MLflow's active experiment.
    """
    global _session
    request = (Path(directory).expanduser().resolve(), os.environ.get("MLFLOW_TRACKING_URI") or None, experiment)
    with _switching:
        if _session and _session.request == request:
            return
        untrack()
        _session = Session(*request)


def untrack() -> None:
    """Store what is waiting and undo `track`."""
    global _session
    with _switching:
        session, _session = _session, None
        if session:
            session.close()


def is_tracking() -> bool:
    return _session is not None


def flush() -> None:
    """Return once every finished trace is in the store."""
    if session := _session:
        session.writer.flush()


@contextmanager
def untraced() -> Iterator[None]:
    """Record no spans in this context. Other threads and tasks are still traced."""
    if not _session:
        yield
        return
    import mlflow

    with mlflow.tracing.context(enabled=False):
        yield
