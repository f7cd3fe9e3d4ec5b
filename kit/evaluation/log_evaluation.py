"""What an evaluation leaves in MLflow."""

from collections.abc import Iterator
from typing import Any

import dspy

from kit import tracking
from kit.bridge.catalog import source_hash
from kit.bridge.program import Program
from kit.evaluation import markdown, wording
from kit.evaluation.metric import Metric, metric_name
from kit.evaluation.records import ARTIFACT, record
from kit.evaluation.report import Report
from kit.evaluation.row_text import graded_outputs, input_text, label_text, output_text
from kit.evaluation.rows import Row
from kit.evaluation.runner import task_lm
from kit.models.factory import describe
from kit.models.usage import Usage
from kit.values import digest

SHOWN_ROWS = 100  # The UI shows a page of over 100 kB as its source.
CELL = 120


def repeatable(program: dspy.Module, metric: Metric) -> dict[str, Any]:
    """The parameters that someone needs to make the same run again."""
    if not tracking.is_tracking():
        return {}
    model = describe(task_lm())
    params = {name if name == "model" else f"model.{name}": value for name, value in model.items()}
    if isinstance(program, Program):
        saved = program.saved()
        params["program_hash"] = saved.fingerprint() if saved.call_sites else "uncompiled"
        params["graph_hash"] = digest([(path, source_hash(node)) for path, node in program.catalog.functions.items()])
    else:
        prompts = [(name, p.signature.instructions, p.demos) for name, p in program.named_predictors()]
        params["program_hash"] = digest(prompts)
    return params | {"metric": metric_name(metric)}


def usage_metrics(usage: Usage) -> dict[str, float | None]:
    billed = {name: getattr(usage, name) for name in ("calls", "tokens", "dollars")}
    return billed | {"replayed_calls": usage.replayed.calls}


def log_report(run: tracking.TrackedRun, report: Report) -> None:
    if run.id is None:
        return
    low, high = report.interval
    metrics = {"score": report.score, "score_low": low, "score_high": high, "errors": report.errors}
    metrics |= {"rows": len(report.rows), "complete": float(report.complete)} | usage_metrics(report.usage)
    metrics |= {f"score.{name}": part.score for name, part in report.parts.items()}
    metrics |= {f"latency_{name}": seconds for name, seconds in report.latency.items()}
    metrics |= {f"{name}_per_row": amount for name, amount in report.per_row.items()}
    if report.trials > 1:
        metrics |= {"pass_at_k": report.pass_at_k.score, "pass_all_k": report.pass_all_k.score}
    run.metrics(metrics)
    run.params({"judges": ", ".join(report.judges)} if report.judges else {})
    run.describe(f"**Score:** {report.headline()}")
    run.text(ARTIFACT, record(report))
    run.text(tracking.SUMMARY, _summary(run, report))
    run.table("rows.json", _table(report))
    run.figure("rows.png", lambda figure: _draw(figure, report))
    if not report.complete:
        run.fail()


def traced_output(run: tracking.TrackedRun, row: Row) -> str:
    """A table's cell with what was graded, which leads to the row's trace."""
    text = markdown.code(output_text(row), CELL) or "(empty)"
    return f"{text} ([trace]({run.trace_link(row.trace_id)}))" if row.trace_id else text


def question_and_label(row: Row) -> list[str]:
    return [markdown.code(text(row), CELL) for text in (input_text, label_text)]


def _summary(run: tracking.TrackedRun, report: Report) -> str:
    failed = report.failed
    rows = [
        (row.index, f"{row.score:.2g}", *question_and_label(row), traced_output(run, row))
        for row in failed[:SHOWN_ROWS]
    ]
    more = f"The first {SHOWN_ROWS} are shown. `rows.json` has every row." if failed[SHOWN_ROWS:] else None
    return markdown.page(
        f"## {report.headline()}",
        markdown.block(str(report)),
        f"### {wording.count(len(failed), 'row')} failed",
        markdown.table(("Row", "Score", "Input", "Label", "Output"), rows) if rows else None,
        more,
    )


def _table(report: Report) -> Iterator[dict[str, Any]]:
    """Only the first few columns fit in a window, so the inputs, labels and graded outputs go there."""
    runs = (run for row in report.rows for run in row.runs)
    for run, cells in zip(runs, report.table(), strict=True):
        first = [f"example.{name}" for name in run.example] + [f"output.{name}" for name in graded_outputs(run)]
        yield {name: cells[name] for name in (*first, "score") if name in cells} | cells


def _draw(figure: Any, report: Report) -> None:
    scores, seconds = figure.subplots(1, 2)
    scores.hist([row.score for row in report.rows], bins=10, range=(0, 1))
    scores.set(xlabel="score", ylabel="rows")
    seconds.hist([row.seconds for row in report.rows], bins=20)
    seconds.set(xlabel="seconds a row")
    figure.suptitle(report.headline())
