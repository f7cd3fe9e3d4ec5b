"""Several runs side by side, each paired with the first."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from kit.evaluation import wording
from kit.evaluation.comparison import Comparison, compare
from kit.evaluation.groups import Names
from kit.evaluation.report import Report, percentiles, read_report


class Line(NamedTuple):
    name: str
    report: Report
    comparison: Comparison | None  # With the first run. None for that one, and where either finished no row.

    @property
    def model_seconds(self) -> dict[str, float]:
        """A replayed reply counts with the time that it first took, and waiting for a turn does not count."""
        seconds: list[Any] = [run.usage.total.seconds for row in self.report.rows for run in row.runs]
        return {} if None in seconds or not seconds else percentiles(seconds) | {"mean": fmean(seconds)}

    def cells(self) -> list[str]:
        report, comparison, seconds = self.report, self.comparison, self.model_seconds
        score, against = "unknown", ""
        if report.score is not None:
            score = "{:.1%} ({:.1%} to {:.1%})".format(report.score, *report.interval)
        if comparison:
            points = (100 * each for each in (comparison.difference, *comparison.interval))
            against = "{}: {:+.1f} ({:+.1f} to {:+.1f})".format(comparison.verdict, *points)
        tokens, dollars = report.per_row["tokens"], report.per_row["dollars"]
        rows = f"{len(report.rows):,}" + ("" if report.complete else f" of {report.planned:,}")
        return [
            self.name,
            rows + (f", {report.errors} crashed" if report.errors else ""),
            score,
            against,
            "unknown" if tokens is None else f"{tokens:,.0f}",
            wording.amount(dollars, "dollars"),
            *(wording.amount(seconds.get(name), "seconds") for name in ("p50", "p95")),
        ]


class ComparisonTable(list[Line]):
    @classmethod
    def of(cls, runs: Iterable[tuple[str, Report | str | Path]], group_by: Names = None) -> ComparisonTable:
        """From pairs of a name and anything that `compare` takes."""
        (name, first), *others = ((name, read_report(run)) for name, run in runs)
        table = cls([Line(name, first, None)])
        for name, report in others:
            comparison = compare(first, report, group_by=group_by) if first.rows and report.rows else None
            table.append(Line(name, report, comparison))
        return table

    @property
    def any_worse(self) -> bool:
        return any(line.comparison and line.comparison.verdict == "worse" for line in self)

    def to_dict(self) -> dict[str, Any]:
        runs = [
            {"name": line.name, **line.report.to_dict(), "model_seconds": line.model_seconds}
            | {"comparison": line.comparison and line.comparison.to_dict()}
            for line in self
        ]
        return {"runs": runs}

    def __str__(self) -> str:
        head = ["", "rows", "score (95% interval)", "points against the first", "tokens", "cost", "latency", "p95"]
        legend = "Tokens, cost and latency are for one row with nothing cached. Latency is the models' median time."
        return f"{wording.table([head, *(line.cells() for line in self)])}\n{legend}"

    __repr__ = __str__
