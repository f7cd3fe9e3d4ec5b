"""What a row costs, as one figure: dollars, or the models' seconds where they are all free."""

from collections.abc import Hashable, Iterable, Sequence
from math import fsum
from statistics import fmean
from typing import Literal, NamedTuple

from kit.evaluation import wording
from kit.evaluation.rows import Row
from kit.evaluation.statistics import ratio_interval, unit_means
from kit.models.usage import Totals

type Unit = Literal["dollars", "seconds"]


def cost_unit(totals: Iterable[Totals]) -> Unit | None:
    """None if a price is unknown."""
    dollars = [total.dollars for total in totals]
    return None if None in dollars else "dollars" if any(dollars) else "seconds"


def row_cost(row: Row, unit: Unit) -> float | None:
    """With nothing cached and without the metric, as the mean of its trials."""
    costs = [getattr(run.usage.total, unit) for run in row.runs]
    return None if None in costs else fmean(costs)


class Saving(NamedTuple):
    """The cost of a row before and after, the share that is saved, and its 95% interval. A rise is negative."""

    unit: Unit
    before: float
    after: float
    share: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, pairs: Sequence[tuple[Row, Row]], units: Sequence[Hashable]) -> Saving | None:
        """None if a cost is unknown, or there was none to save. Rows with equal `units` count as one."""
        if (unit := cost_unit(run.usage.total for pair in pairs for row in pair for run in row.runs)) is None:
            return None
        sides: list[list[float]] = []
        for side in (0, 1):
            known = [cost for pair in pairs if (cost := row_cost(pair[side], unit)) is not None]
            if len(known) < len(pairs):
                return None
            sides.append(unit_means(zip(units, known, strict=True)))
        before, after = map(fmean, sides)
        if not before:
            return None
        ratio, ratios = fsum(sides[1]) / fsum(sides[0]), ratio_interval(*sides)
        return cls(unit, before, after, 1 - ratio, ratios and (1 - ratios[1], 1 - ratios[0]))

    def __str__(self) -> str:
        interval = " (95% interval {:.1%} to {:.1%})".format(*self.interval) if self.interval else ""
        before, after = (wording.amount(cost, self.unit) for cost in (self.before, self.after))
        return f"{self.share:.1%}{interval}: from {before} to {after} a row"
