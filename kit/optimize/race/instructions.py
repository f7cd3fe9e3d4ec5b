"""New instructions from a reflection model. It reads training runs only, so validation stays a fair judge."""

from typing import Any

import dspy

from kit.evaluation.rows import Row
from kit.models.failures import classify
from kit.optimize.media import Media, with_placeholders
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.reflection import SHORT, THOROUGH, reword
from kit.values import digest

STYLES = (SHORT, THOROUGH)
RUNS_SHOWN = 10
FAILURES_SHOWN = 7
LONGEST_VALUE = 600


def propose_instructions(
    student: dspy.Module, pool: DemoPool, lm: dspy.BaseLM, notes: list[str]
) -> list[dict[str, str]]:
    """For each style, new instructions by predictor name. A proposal that cannot be read is skipped, with a note."""
    wordings: list[dict[str, str]] = [{} for _ in STYLES]
    for name, predictor in student.named_predictors():
        if getattr(predictor, "keeps_instructions", False):
            continue
        signature = predictor.signature
        about = {"current_instructions": signature.instructions, "step_fields": signature.signature}
        media: list[Media] = []
        runs = _describe_runs(name, pool, media)
        for wording, style in zip(wordings, STYLES, strict=True):
            try:
                text = reword(lm, media, **about, runs=runs, style=style)
            except Exception as error:
                if classify(error) != "row":
                    raise
                notes.append(f"The reflection model gave no usable instructions for {name} ({type(error).__name__}).")
                break
            if text != signature.instructions:
                wording[name] = text
    return wordings


def _describe_runs(name: str, pool: DemoPool, media: list[Media]) -> str:
    runs = [run for _, run in pool.runs if run.status != "ok" or any(called == name for called, _, _ in run.trace)]
    runs.sort(key=lambda run: run.score)
    shown = runs[:FAILURES_SHOWN] + runs[FAILURES_SHOWN:][FAILURES_SHOWN - RUNS_SHOWN :]
    return "\n\n".join(_describe(name, run, media) for run in shown)


def _describe(name: str, run: Row, media: list[Media]) -> str:
    def clip(value: Any) -> str:
        return str(with_placeholders(value, media))[:LONGEST_VALUE]

    def line(fields: Any) -> str:
        return "; ".join(f"{field} = {clip(value)}" for field, value in fields.items())

    # Sorted, because parallel branches finish in any order.
    steps = sorted(((inputs, outputs) for called, inputs, outputs in run.trace if called == name), key=digest)
    parts = {
        "Program input": line(run.example.inputs()),
        "This step": "\n".join(f"{line(inputs)} -> {line(outputs)}" for inputs, outputs in steps),
        "Expected of the program": line(run.example.labels()),
        "Score": f"{run.score:.2g}",
        "Feedback": clip(run.error or run.feedback or ""),
    }
    return "\n".join(f"{title}: {text}" for title, text in parts.items() if text)
