"""What a compile for cost found: whether the score held, the saving, and when the compile has paid for itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kit import tracking
from kit.evaluation import wording
from kit.evaluation.comparison import Comparison, Parity
from kit.evaluation.costs import Saving
from kit.models.usage import Totals
from kit.optimize.cost.frontier import Frontier


@dataclass
class CostSummary:
    """`parity`, `saving` and `payback_runs` come from the test, and are None without one or with nothing changed."""

    tolerance: float
    frontier: Frontier | None
    point: int | None = None  # If the caller chose one.
    parity: Parity | None = None
    saving: Saving | None = None
    spent: float | None = None  # On the whole compile with an empty cache, in the saving's unit.

    def measure(self, comparison: Comparison, spent: Totals) -> None:
        self.parity, self.saving = comparison.parity(self.tolerance), comparison.saving
        self.spent = self.saving and getattr(spent, self.saving.unit)

    @property
    def payback_runs(self) -> int | None:
        if self.saving is None or self.spent is None or self.saving.share <= 0:
            return None
        return math.ceil(self.spent / (self.saving.before - self.saving.after))

    def to_dict(self) -> dict[str, Any]:
        parts = {name: (part := getattr(self, name)) and part._asdict() for name in ("parity", "saving")}
        plain = {name: getattr(self, name) for name in ("tolerance", "spent", "payback_runs")}
        return parts | plain | {"frontier": self.frontier and self.frontier.to_list()}

    def lines(self) -> Iterator[tuple[str, Any]]:
        if self.saving:
            yield "saving", self.saving
            if (runs := self.payback_runs) is not None:
                spent = wording.amount(self.spent, self.saving.unit)
                yield "payback", f"after {wording.count(runs, 'run')}; with an empty cache the compile costs {spent}"
        if self.frontier and len(self.frontier) > 1:
            yield "frontier", self.frontier

    def log(self, run: tracking.TrackedRun) -> None:
        """The frontier's picture replaces Race's own, since it has the points' numbers and the unit of cost."""
        run.metrics({"saving": self.saving and self.saving.share, "payback_runs": self.payback_runs})
        if self.parity:
            run.params({"parity": self.parity.verdict})
        if self.frontier:
            run.table("frontier.json", self.frontier.to_list())
            run.figure("score_against_cost.png", self.frontier.draw)
