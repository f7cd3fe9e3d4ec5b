"""Assertions that fail a pytest test when a graph gets worse."""

from pathlib import Path

from kit.evaluation.check import TOLERANCE, check_fractions, is_worse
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


def assert_no_worse(report: Report, than: Report | str | Path, *, tolerance: float | None = TOLERANCE) -> None:
    """Fail on a drop from a recorded run that is proven, or larger than `tolerance`. Lists the rows that changed.

    Use 0 with a deterministic model. With None, only a proven drop fails.
    """
    __tracebackhide__ = True
    _assert_complete(report)
    check_fractions(tolerance=tolerance)
    comparison = compare(than, report)
    if is_worse(comparison, tolerance):
        raise AssertionError(f"Worse than the recorded run. {comparison}\n{comparison.changes(SHOWN_ROWS)}")


def _assert_complete(report: Report) -> None:
    __tracebackhide__ = True
    if not report.complete:
        raise AssertionError(f"Only {len(report.rows)} of {report.planned} rows finished. {report.stopped}")
