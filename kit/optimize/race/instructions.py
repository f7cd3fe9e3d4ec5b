"""New instructions from a reflection model. It reads training runs only, so validation stays a fair judge."""

import dspy

from kit.evaluation.rows import Row
from kit.models.failures import classify
from kit.optimize.race.demo_pool import DemoPool

STYLES = ("Short: only what the runs show to be missing.", "Thorough: spell out every rule, format and label.")
RUNS_SHOWN = 10
FAILURES_SHOWN = 7
LONGEST_VALUE = 600


class Reword(dspy.Signature):
    """Write better instructions for one step of a program, having read how it did on some examples.

    Keep what the current instructions require. State general rules, and do not quote the examples' answers.
    """

    current_instructions: str = dspy.InputField()
    step_fields: str = dspy.InputField()
    runs: str = dspy.InputField()
    style: str = dspy.InputField()
    new_instructions: str = dspy.OutputField()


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
        for wording, style in zip(wordings, STYLES, strict=True):
            try:
                with dspy.context(lm=lm):
                    reply = dspy.Predict(Reword)(**about, runs=_describe_runs(name, pool), style=style)
            except Exception as error:
                if classify(error) != "row":
                    raise
                notes.append(f"The reflection model gave no usable instructions for {name} ({type(error).__name__}).")
                break
            if (text := (reply.new_instructions or "").strip()) != signature.instructions:
                wording[name] = text
    return wordings


def _describe_runs(name: str, pool: DemoPool) -> str:
    runs = [run for _, run in pool.runs if run.status != "ok" or any(called == name for called, _, _ in run.trace)]
    runs.sort(key=lambda run: run.score)
    shown = runs[:FAILURES_SHOWN] + runs[FAILURES_SHOWN:][FAILURES_SHOWN - RUNS_SHOWN :]
    return "\n\n".join(_describe(name, run) for run in shown)


def _describe(name: str, run: Row) -> str:
    steps = sorted(f"{_clip(inputs)} -> {_clip(outputs)}" for called, inputs, outputs in run.trace if called == name)
    parts = {
        "Program input": _clip(run.example.inputs().toDict()),
        "This step": "\n".join(steps),
        "Expected of the program": _clip(run.example.labels().toDict()),
        "Score": f"{run.score:.2g}",
        "Feedback": str(run.error or run.feedback or "")[:LONGEST_VALUE],
    }
    return "\n".join(f"{title}: {text}" for title, text in parts.items() if text)


def _clip(fields: dict[str, object]) -> str:
    return "; ".join(f"{name} = {str(value)[:LONGEST_VALUE]}" for name, value in fields.items())
