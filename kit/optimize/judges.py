"""Compiling a judge on people's verdicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from kit.errors import KitError
from kit.evaluation.graders.judging import Agreement, Judge
from kit.evaluation.report import Report
from kit.evaluation.task import SPLITS
from kit.optimize.compile import compile
from kit.optimize.result import CompileResult
from kit.runtime.loop import on_this_loop


@dataclass(frozen=True)
class JudgeResult:
    """`before` and `after` are measured on rows that the search never saw."""

    judge: Judge
    before: Agreement
    after: Agreement
    compiled: CompileResult

    def save(self, path: str | Path) -> None:
        """For `kit.graders.judge(..., program=path)`."""
        self.compiled.program.save(path)

    def __str__(self) -> str:
        return f"Before: {self.before}\nAfter: {self.after}\n\n{self.compiled}"


def compile_judge(
    judge: Judge, examples: Iterable[dspy.Example], label: str | None = None, **options: Any
) -> JudgeResult:
    """Tune a judge to agree with thumbs, or with the pass or fail in the column `label`. `options` are `compile`'s."""
    if not isinstance(judge, Judge):
        raise KitError("Only a `kit.graders.judge` can be compiled. An MLflow judge has its own `align`.")
    task: Any = judge.task(examples, label)
    defaults = {"name": "compile judge", "lm": judge.lm, "group_by": task.group_by}
    result = compile(task.graph, task.metric, **{name: task.split(name) for name in SPLITS}, **defaults | options)
    if not (result.before and result.after and result.complete):
        raise KitError(f"The judge's agreement could not be measured: {result.stopped}")
    return JudgeResult(judge.with_program(result.program), _agreement(result.before), _agreement(result.after), result)


async def acompile_judge(judge: Judge, examples: Iterable[dspy.Example], *args: Any, **options: Any) -> JudgeResult:
    return await on_this_loop(lambda: compile_judge(judge, examples, *args, **options))


def _agreement(report: Report) -> Agreement:
    """A verdict that could not be read is a disagreement."""
    given = [row.example.passed for row in report.rows]
    judged = [row.example.passed == row.passed for row in report.rows]
    return Agreement.of(given, judged, [row.key for row in report.rows])
