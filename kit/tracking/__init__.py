"""Runs and traces in MLflow. Until `track()` is called, everything here is a no-op and MLflow is not imported."""

from kit.tracking.rows import RowTrace, row_trace
from kit.tracking.runs import Run, read_artifact, run
from kit.tracking.session import flush, is_tracking, track, untraced

__all__ = ["RowTrace", "Run", "flush", "is_tracking", "read_artifact", "row_trace", "run", "track", "untraced"]
