"""Runs and traces in MLflow. Until `track()` is called, everything here is a no-op and MLflow is not imported."""

from kit.tracking.model import log_model
from kit.tracking.promotion import promote, rollback
from kit.tracking.recorded import read_artifact, read_trace, whereabouts
from kit.tracking.rows import RowTrace, row_trace
from kit.tracking.runs import SUMMARY, TrackedRun, run
from kit.tracking.session import flush, is_tracking, track, untraced, untrack

__all__ = [
    "SUMMARY",
    "RowTrace",
    "TrackedRun",
    "flush",
    "is_tracking",
    "log_model",
    "promote",
    "read_artifact",
    "read_trace",
    "rollback",
    "row_trace",
    "run",
    "track",
    "untraced",
    "untrack",
    "whereabouts",
]
