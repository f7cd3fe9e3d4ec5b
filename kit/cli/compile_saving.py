"""Whether `kit compile` may write its program: never a worse one, and never at the loss of what is there."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kit.bridge.catalog import ProgramMismatch
from kit.errors import KitError
from kit.evaluation.comparison import ROUNDING, Comparison, compare
from kit.evaluation.report import Report
from kit.files import write_atomically
from kit.optimize.result import CompileResult


class Decision(NamedTuple):
    save: bool
    failed: bool = False
    reason: str = ""


@dataclass
class Previous:
    """The file at the output path, and how it scores on the rows that will judge the new program."""

    path: Path
    split: str
    report: Report | None = None
    new_report: Report | None = None
    problem: str | None = None  # Why it cannot be scored.
    backup: Path | None = None

    def measure(self, load: Callable[[], Any], score: Callable[[Any], Report]) -> None:
        try:
            program = load()
        except KitError as error:
            self.problem = str(error)
            return
        try:
            self.report = score(program)
        except ProgramMismatch as error:
            self.problem = str(error)

    @property
    def comparison(self) -> Comparison | None:
        old, new = self.report, self.new_report
        return compare(old, new) if old and new and old.complete and new.complete else None

    def back_up(self) -> None:
        names = (f"{self.path.name}.{number}.bak" for number in itertools.count(1))
        self.backup = next(path for path in map(self.path.with_name, names) if not path.exists())
        write_atomically(self.backup, self.path.read_bytes())

    def to_dict(self) -> dict[str, Any]:
        comparison = self.comparison
        return {
            "path": str(self.path),
            "split": self.split,
            "score": self.report.score if self.report and comparison else None,
            "new_score": self.new_report.score if self.new_report and comparison else None,
            "comparison": comparison and comparison.to_dict(),
            "problem": self.problem,
            "backup": self.backup and str(self.backup),
        }

    def __str__(self) -> str:
        if self.report and self.new_report and (comparison := self.comparison):
            scores = f"{self.path} scores {self.report.score:.1%} and the new program {self.new_report.score:.1%}"
            losses = f"\nIt is worse on:\n{comparison.losses()}" if comparison.worse_groups else ""
            return (
                f"On the same {self.split} rows, {scores}.\nAgainst the saved program, {comparison.headline()}.{losses}"
            )
        backup = f"\nA copy of it is kept as {self.backup}." if self.backup else ""
        return f"The saved program could not be compared: {self.problem or 'the rows did not finish.'}{backup}"


def decide(result: CompileResult, previous: Previous | None) -> Decision:
    if result.after and result.after.rows and result.after.errors == len(result.after.rows):
        return Decision(False, True, "every test row crashed")
    is_picked = result.cost is not None and result.cost.point is not None
    if not is_picked and (fault := _shortfall(result)):
        return Decision(False, True, fault)
    if hurt := result.hurt_groups():
        return Decision(False, True, f"the new program tested worse on the protected group {hurt[0]}")
    if previous is None:
        return Decision(True)
    if not result.complete:
        return Decision(False, True, "the test did not finish")
    if is_picked:
        return Decision(True)
    comparison = previous.comparison
    if not result.changed and not (comparison and comparison.verdict == "better"):
        return Decision(False, previous.problem is not None, "this compile found nothing better")
    if previous.problem:
        return Decision(True)
    if comparison is None:
        return Decision(False, True, "the comparison with it did not finish")
    if comparison.difference < -ROUNDING - (result.cost.tolerance if result.cost else 0):
        mend = ". To keep both, give another --out" if result.cost else ""
        return Decision(False, True, f"the new program scores lower{mend}")
    if result.cost and comparison.saving and comparison.saving.share <= 0 and comparison.difference <= ROUNDING:
        return Decision(False, False, "the new program is no cheaper")
    if hurt := result.hurt_groups(comparison):
        return Decision(False, True, f"the new program scores lower on the protected group {hurt[0]}")
    return Decision(True)


def _shortfall(result: CompileResult) -> str | None:
    """Where the test went against the new program. A test that could not tell does not."""
    cost, comparison = result.cost, result.comparison
    if comparison is None:
        return None
    is_worse = cost and cost.parity and cost.parity.verdict == "worse"
    if is_worse or comparison.difference < -ROUNDING - (cost.tolerance if cost else 0):
        return "the new program tested worse than the one that it started from"
    return "the new program was no cheaper in the test" if cost and cost.saving and cost.saving.share <= 0 else None
