"""The release gate: whether a saved program still fits its graph, scores as recorded and costs what it may."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dspy

from kit.bridge.catalog import ProgramMismatch, source_hash
from kit.errors import KitError
from kit.evaluation import markdown, wording
from kit.evaluation.comparison import Comparison, compare
from kit.evaluation.evaluate import evaluate
from kit.evaluation.metric import Metric, metric_name
from kit.evaluation.program import GraphProgram, as_program
from kit.evaluation.report import Report, read_report
from kit.evaluation.row_text import input_text, label_text, output_text
from kit.evaluation.rows import Row, data_hash
from kit.models.budget import Budget
from kit.runtime.loop import on_this_loop

TOLERANCE = 0.03
ROUNDING = 1e-9
SHOWN_ROWS = 20


class Finding(NamedTuple):
    name: str
    passed: bool
    detail: str


@dataclass(repr=False)
class CheckResult:
    """`report` is None if the program does not fit the graph. `comparison` is with the baseline, if one was given."""

    findings: list[Finding]
    report: Report | None = None
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def drifted(cls, error: ProgramMismatch) -> CheckResult:
        return cls([Finding("drift", False, str(error))])

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"report": self.report and self.report.to_dict()}
        parts["comparison"] = self.comparison and self.comparison.to_dict()
        findings = [finding._asdict() for finding in self.findings]
        return {"passed": self.passed, "findings": findings, "notes": self.notes} | parts

    def markdown(self) -> str:
        """A summary for a pull request."""
        checks = [
            (name, "passed" if ok else "**failed**", markdown.code(text, 600)) for name, ok, text in self.findings
        ]
        parts = [f"### {self._headline()}", markdown.table(("Check", "Result", "Detail"), checks)]
        parts += ["\n".join(f"- {markdown.code(note, 600)}" for note in self.notes)]
        if rows := self._rows_to_see():
            kind = "lost against the baseline" if self.comparison else "that failed"
            parts += [f"Rows {kind}: {len(rows)}" + (f" (the first {SHOWN_ROWS})" if rows[SHOWN_ROWS:] else "")]
            cells = [
                (row.index, f"{row.score:.2f}", *(markdown.code(t(row)) for t in (input_text, label_text, output_text)))
                for row in rows[:SHOWN_ROWS]
            ]
            parts += [markdown.table(("Row", "Score", "Input", "Label", "Output"), cells)]
        return markdown.page(*parts)

    def __str__(self) -> str:
        lines = [(name, f"{'ok' if passed else 'FAILED'}: {detail}") for name, passed, detail in self.findings]
        text = wording.columns([*lines, *(("note", note) for note in self.notes)])
        changes = self.comparison.changes(SHOWN_ROWS) if self.comparison and not self.passed else ""
        return "\n\n".join(filter(None, [text, changes, f"{self._headline()}."]))

    __repr__ = __str__

    def _headline(self) -> str:
        failed = ", ".join(finding.name for finding in self.findings if not finding.passed)
        return f"The check failed: {failed}" if failed else "The check passed"

    def _rows_to_see(self) -> list[Row]:
        if self.comparison:
            return [after for before, after in self.comparison.changed if after.score < before.score]
        return self.report.failed if self.report else []


def check(
    program: Any,
    metric: Metric,
    examples: Iterable[dspy.Example],
    *,
    tolerance: float = TOLERANCE,
    min_score: float | None = None,
    baseline: Report | str | Path | None = None,
    max_dollars_per_row: float | None = None,
    max_tokens_per_row: float | None = None,
    budget: Budget | None = None,
    name: str = "check",
    **options: Any,
) -> CheckResult:
    """Evaluate a loaded program, and fail it on drift, on a lower score or on too high a cost.

    The score may fall `tolerance` below the one that the program recorded, or below `baseline`'s (a report, its file or
    its run), and never below `min_score`. Costs count replayed calls too, so that the cache cannot change the result.
    `options` are those of `kit.evaluate`.
    """
    check_fractions(tolerance=tolerance, min_score=min_score)
    program = as_program(program)
    made_by = program.made_by or {}
    recorded, before = made_by.get("test"), None if baseline is None else read_report(baseline)
    if not (recorded or before) and min_score is None:
        raise KitError(
            "The program has no recorded test score to hold it to. "
            "Compile it with a test split, or give --min-score or --baseline (min_score= or baseline=)."
        )
    try:
        report = evaluate(program, metric, examples, budget=budget, name=name, **options)
    except ProgramMismatch as error:
        return CheckResult.drifted(error)
    if not report.complete:
        return CheckResult([Finding("rows", False, f"{report.headline()}. {report.stopped}")], report)
    comparison = compare(before, report) if before else None
    limits = {"dollars": max_dollars_per_row, "tokens": max_tokens_per_row}
    findings = [
        Finding("drift", True, "the program fits every call that the rows made"),
        *_scores(report, recorded, comparison, tolerance, min_score),
        *_costs(report, limits, budget),
    ]
    return CheckResult(findings, report, comparison, [*_differences(program, metric, report), *report.notes])


async def acheck(program: Any, metric: Metric, examples: Iterable[dspy.Example], **options: Any) -> CheckResult:
    """`check` for async code."""
    return await on_this_loop(lambda: check(program, metric, examples, **options))


def check_fractions(**fractions: float | None) -> None:
    for name, fraction in fractions.items():
        if fraction is not None and not 0 <= fraction <= 1:
            raise KitError(f"`{name}` is on the scores' scale of 0 to 1, not {fraction}. For 3 points, give 0.03.")


def is_worse(comparison: Comparison, tolerance: float | None) -> bool:
    """A proven drop of any size, or one past `tolerance` that noise might explain."""
    return comparison.verdict == "worse" or (tolerance is not None and comparison.difference < -tolerance - ROUNDING)


def _scores(
    report: Report, recorded: Any, comparison: Comparison | None, tolerance: float, min_score: float | None
) -> Iterator[Finding]:
    score, allowed = report.score or 0.0, f"it may fall {100 * tolerance:g} points"
    if comparison:
        detail = f"{report.headline()}; against the baseline, {comparison}; {allowed}"
        yield Finding("score", not is_worse(comparison, tolerance), detail)
    elif recorded:
        detail = f"{report.headline()}, against {recorded['after']:.1%} recorded; {allowed}"
        yield Finding("score", score >= recorded["after"] - tolerance - ROUNDING, detail)
    if min_score is not None:
        yield Finding("minimum", score >= min_score - ROUNDING, f"{score:.1%}, against at least {min_score:.1%}")
    if report.errors == len(report.rows) * report.trials:
        yield Finding("rows", False, f"every row crashed: {report.causes.most_common(1)[0][0]}")


def _costs(report: Report, limits: Mapping[str, float | None], budget: Budget | None) -> Iterator[Finding]:
    capped: list[Any] = [(unit, "a row", report.per_row[unit], limit) for unit, limit in limits.items()]
    for unit in ("calls", "tokens", "dollars") if budget else ():
        capped.append((unit, "in all", getattr(report.usage.total, unit), getattr(budget, unit)))
    capped = [each for each in capped if each[-1] is not None]
    for unit, scope, spent, limit in capped:
        if spent is None:
            mend = "Give the model's price with --price IN OUT." if unit == "dollars" else "Limit its calls instead."
            yield Finding("cost", False, f"the model reports no {unit}, so their limit cannot be held. {mend}")
        else:
            detail = f"{spent:,.6g} {unit} {scope}, against at most {limit:,.6g}"
            yield Finding("cost", spent <= limit * (1 + ROUNDING), detail)
    if not capped:
        yield Finding("cost", True, f"{wording.cost(report.per_row)} a row, with no limit set")


def _differences(program: GraphProgram, metric: Metric, report: Report) -> Iterator[str]:
    """What has changed since the compile, and may explain another score."""
    made_by, catalog = program.made_by or {}, program.catalog
    if edited := [n for n, was in catalog.node_hashes().items() if was != source_hash(catalog.functions.get(n))]:
        yield f"The code of {', '.join(edited)} has changed since the compile."
    if report.errors:
        yield f"{report.errors} crashed, and count as failures: {report.causes.most_common(1)[0][0]}"
    if replayed := report.usage.replayed.calls:
        yield f"{replayed} of {report.usage.total.calls} replies came from the cache, not from today's model."
    if not (test := made_by.get("test")):
        return
    if made_by.get("fingerprint") != program.saved().fingerprint():
        yield "The program has been edited since its score was recorded."
    if test["data_hash"] != data_hash(row.example for row in report.rows):
        yield f"These are not the {test['rows']} rows that the recorded score is from."
    if made_by.get("metric") != metric_name(metric):
        yield f"The recorded score is by {made_by.get('metric')}, and this one by {metric_name(metric)}."
    if (models := sorted(report.usage.by_model)) != made_by.get("models"):
        were = ", ".join(made_by.get("models", ()))
        yield f"The recorded score is from {were}, and this one from {', '.join(models)}."
