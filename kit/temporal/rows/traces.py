"""One trace a row under the caller's MLflow run, wherever the row ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kit import tracking
from kit.bridge.discovery import inputs_of
from kit.evaluation.rows import Row
from kit.evaluation.runner import Job
from kit.temporal.rows.workflows import Tracing
from kit.tracking import context


def current_tracing() -> Tracing | None:
    if not context.session:
        return None
    experiment, run = context.session.stores.chosen.experiment, context.current_run.get()
    # One store has many addresses, but an experiment's moment of birth is the same through all of them.
    return Tracing(experiment.name, f"{experiment.experiment_id}/{experiment.creation_time}", run.id if run else None)


def reaches(wanted: Tracing | None) -> bool:
    """Whether this process's traces go to that experiment, and not to a local folder because its server is down."""
    session, own = context.session, current_tracing()
    return bool(
        wanted and session and own and own.store == wanted.store and session.stores.available() is session.stores.chosen
    )


def summarize(job: Job, row: Row, worker: str) -> None:
    """Give the caller's run a trace with the scores, for a row whose steps were traced elsewhere or earlier."""
    tags = {"row": job.index, "trial": job.trial, "phase": job.label, "worker": worker, "steps_in": row.trace_id or ""}
    with tracking.row_trace(job.label or "row", inputs_of(job.example), tags) as trace:
        row.trace_id = trace.id
        if trace.id:
            trace.finish(row.outputs, {"score": row.score, **row.parts}, row.feedback, row.error)


class _CallersRun(tracking.Run):
    def __init__(self, run_id: str | None) -> None:
        super().__init__()
        self._run_id = run_id

    def id_in(self, store: Any) -> str | None:
        return None if context.session and context.session.stores.is_fallback(store) else self._run_id


class Follower:
    """Keeps a worker tracing into its caller's experiment. It changes experiments only between rows."""

    def __init__(self) -> None:
        self._rows = 0
        self._lock = threading.Lock()

    @contextmanager
    def following(self, wanted: Tracing | None) -> Iterator[None]:
        if wanted is None:
            with tracking.untraced():
                yield
            return
        with self._lock:
            own = current_tracing()
            if not self._rows and (own is None or own.experiment != wanted.experiment):
                tracking.track(context.session.stores.directory if context.session else "mlruns", wanted.experiment)
            self._rows += 1
        token = context.current_run.set(_CallersRun(wanted.run_id if reaches(wanted) else None))
        try:
            yield
        finally:
            context.current_run.reset(token)
            tracking.flush()  # A row that is reported must not lose its trace to a kill.
            with self._lock:
                self._rows -= 1
