"""What a compile leaves in MLflow."""

import re
from typing import Any, Self

from kit import tracking
from kit.evaluation.log_evaluation import usage_metrics
from kit.evaluation.records import ARTIFACT, record
from kit.evaluation.report import Report
from kit.optimize import pages
from kit.optimize.finetune.log_training import log_training
from kit.optimize.race import Race
from kit.optimize.result import CompileResult


class CompileLog:
    """Keeps the run's summary true from start to end, also where the compile is interrupted, fails or is killed."""

    def __init__(self, run: tracking.TrackedRun, meter: Any) -> None:
        self._run, self._meter = run, meter
        self._before: Report | None = None

    def __enter__(self) -> Self:
        self.searching(None)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error and self._run.id:
            self._run.metrics(usage_metrics(self._meter.usage))
            self._summarize(pages.unfinished(self._before, self._meter.usage, error))

    def searching(self, before: Report | None) -> None:
        self._before = before
        if self._run.id:
            self._summarize(pages.unfinished(before, self._meter.usage, None))

    def finish(self, result: CompileResult, optimizer: Any) -> None:
        if (run := self._run).id is None:
            return
        _log_figures(run, result)
        saved = result.program.saved()
        run.params({"tuned_program_hash": saved.fingerprint()})
        run.text("program.json", saved.text())
        run.text("summary.txt", str(result))
        run.text(pages.PROMPTS, pages.prompts(result))
        _log_prompts(run, result)
        if result.comparison and result.changed:
            run.text(pages.CHANGED_ROWS, pages.changed_rows(run, result.comparison))
        if raced := isinstance(optimizer, Race) and bool(optimizer.history):
            log_race(run, optimizer)
        if result.cost:
            result.cost.log(run)
        log_training(run, result.program)
        self._summarize(pages.summary(run, result, raced))
        if not result.complete:
            run.fail()

    def _summarize(self, summary: pages.Summary) -> None:
        self._run.describe(summary.outline)
        self._run.text(tracking.SUMMARY, summary.page)


def log_race(run: tracking.TrackedRun, race: Race) -> None:
    history = race.history
    run.table("candidates.json", history.table())
    run.figure("race.png", history.draw_race)
    run.figure("score_against_cost.png", history.draw_costs)


def _log_figures(run: tracking.TrackedRun, result: CompileResult) -> None:
    metrics = usage_metrics(result.usage) | {"selection_score": result.selection_score}
    if result.before and result.after:
        # Not as `score`: the UI charts that by start time, and this run starts before its two tests.
        metrics |= {"score_before": result.before.score, "score_after": result.after.score}
        run.text(ARTIFACT, record(result.after))
    if result.comparison:
        low, high = result.comparison.interval
        metrics |= {"difference": result.comparison.difference, "difference_low": low, "difference_high": high}
        run.params({"verdict": result.comparison.verdict if result.changed else "unchanged"})
    run.metrics(metrics)


def _log_prompts(run: tracking.TrackedRun, result: CompileResult) -> None:
    """Each call site's prompt before and after as two versions, each linked to its own test too."""
    for line in (line for line in result.predictors if any(map(str, line.texts))):
        name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{run.name} {line.name}").strip("-")
        sides = zip(("Before", "After"), line.texts, (result.before, result.after), strict=True)
        for side, text, report in list(sides)[: 1 + line.changed]:
            message = f"{side} compiling" + (f": {report.headline()}" if report else "")
            tested = [report.run_id] if report and report.run_id else []
            for each in (run, *(tracking.TrackedRun(run.store, run_id) for run_id in tested)):
                each.prompt(name, pages.registry_text(text), message, reuse=side == "Before")
