"""Assertions that fail a pytest test when a graph gets worse."""

from pathlib import Path

from kit.evaluation.comparison import compare
from kit.evaluation.report import Report
from kit.redaction import redact

SHOWN_ROWS = 20


def assert_score(report: Report, at_least: float) -> None:
    """Fail if the score is below `at_least`, listing the failed rows."""
    __tracebackhide__ = True
    _assert_complete(report)
    if (report.score or 0.0) < at_least:
        failed = [
            f"row {row.index}: {dict(row.example.items())!r:.200} gave {row.cause or row.outputs!r:.200}"
            for row in report.failed[:SHOWN_ROWS]
        ]
        raise AssertionError(redact("\n".join([f"The score is below {at_least:.1%}: {report.headline()}", *failed])))


def assert_no_worse(report: Report, than: Report | str | Path, *, tolerance: float | None = None) -> None:
    """Fail if the verdict against a recorded run is "worse", listing the rows that changed.

    With `tolerance`, also fail on any larger drop, even one that noise could explain. Use 0 with a deterministic model.
    """
    __tracebackhide__ = True
    _assert_complete(report)
    comparison = compare(than, report)
    if comparison.verdict == "worse" or (tolerance is not None and comparison.difference < -tolerance - 1e-12):
        raise AssertionError(f"Worse than the recorded run. {comparison}\n{comparison.changes(SHOWN_ROWS)}")


def _assert_complete(report: Report) -> None:
    __tracebackhide__ = True
    if not report.complete:
        raise AssertionError(f"Only {len(report.rows)} of {report.planned} rows finished. {report.stopped}")
