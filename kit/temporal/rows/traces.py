"""One trace a row under the caller's MLflow run, wherever the row ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kit import context, tracking
from kit.evaluation.log_rows import log_row
from kit.evaluation.rows import Row, inputs_of
from kit.evaluation.runner import Job
from kit.temporal.rows.workflows import Tracing
from kit.tracking.session import current_session


def current_tracing() -> Tracing | None:
    if not (session := current_session()):
        return None
    run = context.current().tracking_run
    experiment = ((run and run.store) or session.stores.chosen).experiment
    # One store has many addresses, but an experiment's moment of birth is the same through all of them.
    store = f"{experiment.experiment_id}/{experiment.creation_time}"
    return Tracing(experiment.name, store, run.id if run else None, run.name if run else None)


def reaches(wanted: Tracing | None) -> bool:
    """Whether this process's traces go to that experiment."""
    own = current_tracing()
    return bool(wanted and own and own.store == wanted.store)


def summarize(job: Job, row: Row, worker: str) -> None:
    """Give the caller's run a trace with the scores, for a row whose steps were traced elsewhere or earlier."""
    tags = {"row": job.index, "trial": job.trial, "phase": job.label, "worker": worker, "steps_in": row.trace_id or ""}
    with tracking.row_trace(job.label or "row", inputs_of(job.example), tags) as trace:
        log_row(trace, row, job.label)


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
                session = current_session()
                tracking.track(session.stores.directory if session else "mlruns", wanted.experiment)
            self._rows += 1
        try:
            run = tracking.TrackedRun(id=wanted.run_id if reaches(wanted) else None, name=wanted.run_name)
            with context.using(tracking_run=run):
                yield
        finally:
            tracking.flush()  # A row that is reported must not lose its trace to a kill.
            with self._lock:
                self._rows -= 1
