"""What a compile leaves in MLflow."""

import re
from typing import Any

from kit import tracking
from kit.evaluation.log_evaluation import usage_metrics
from kit.evaluation.records import ARTIFACT, record
from kit.optimize.finetune.log_training import log_training
from kit.optimize.race import Race
from kit.optimize.result import CompileResult


def log_compile(run: tracking.TrackedRun, name: str, result: CompileResult, optimizer: Any) -> None:
    if run.id is None:
        return
    metrics = usage_metrics(result.usage) | {"selection_score": result.selection_score}
    if result.before and result.after:
        low, high = result.after.interval
        metrics |= {
            "score_before": result.before.score,
            "score": result.after.score,
            "score_low": low,
            "score_high": high,
        }
        run.text(ARTIFACT, record(result.after))
    if result.comparison:
        low, high = result.comparison.interval
        metrics |= {"difference": result.comparison.difference, "difference_low": low, "difference_high": high}
        run.params({"verdict": result.comparison.verdict if result.changed else "unchanged"})
    run.metrics(metrics)
    # The kit's own words only: an error's text would be read as Markdown.
    lines = {name: report.headline() for name, report in (("Before", result.before), ("After", result.after)) if report}
    run.describe("\n".join(f"- **{name}:** {text}" for name, text in (lines | {"Verdict": result.verdict}).items()))
    saved = result.program.saved()
    run.params({"tuned_program_hash": saved.fingerprint()})
    run.text("program.json", saved.text())
    run.text("summary.txt", str(result))
    run.text("predictors.diff", "\n\n".join(f"# {line}\n{line.diff}" for line in result.predictors))
    for site in saved.call_sites:
        if instructions := site.tuning.instructions or site.source["instructions"]:
            run.prompt(re.sub(r"[^A-Za-z0-9_]+", "-", f"{name} {site.name}").strip("-"), instructions)
    if isinstance(optimizer, Race):
        log_race(run, optimizer)
    if result.cost:
        result.cost.log(run)
    log_training(run, result.program)
    if not result.complete:
        run.fail()


def log_race(run: tracking.TrackedRun, race: Race) -> None:
    history = race.history
    run.table("candidates.json", history.table())
    run.figure("race.png", history.draw_race)
    run.figure("score_against_cost.png", history.draw_costs)
