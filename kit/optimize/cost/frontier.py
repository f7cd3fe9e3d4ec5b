"""The programs that no other beat on both score and cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.evaluation import wording
from kit.evaluation.costs import Unit
from kit.evaluation.program import GraphProgram

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False)
class Point:
    name: str
    score: float  # The graph's own on the validation rows, plus this one's lead on those that it ran.
    cost: float
    rows: int
    program: GraphProgram


class Frontier(list[Point]):
    """The cheapest first. The graph as it was and the search's finalists are always among them."""

    def __init__(self, tried: Iterable[Point], original: Point, finalists: list[Point], unit: Unit) -> None:
        self.tried, self.original, self.unit = list(tried), original, unit
        self.chosen: Point | None = None  # None if the program is a mix that the check on groups made.
        best = -1.0
        for point in sorted(self.tried, key=lambda point: (point.cost, -point.score)):
            if point.score > best or point in (original, *finalists):
                self.append(point)
                best = max(best, point.score)

    def to_list(self) -> list[dict[str, Any]]:
        return [
            {"point": number, "name": point.name, "score": point.score, self.unit: point.cost, "rows": point.rows}
            | {"chosen": point is self.chosen}
            for number, point in enumerate(self)
        ]

    def __str__(self) -> str:
        lines = [
            (f"{number}{'*' * (p is self.chosen)}", f"{p.score:.0%}", wording.amount(p.cost, self.unit), p.rows, p.name)
            for number, p in enumerate(self)
        ]
        return wording.table([("point", "score", "a row", "rows", "(on validation rows; * is the chosen one)"), *lines])

    __repr__ = __str__

    def plot(self, path: str | Path) -> None:
        """Write the picture of score against cost."""
        from matplotlib.figure import Figure

        self.draw(figure := Figure(layout="constrained"))
        figure.savefig(path)

    def draw(self, figure: Figure) -> None:
        from matplotlib import ticker

        axes, most = figure.subplots(), max(point.rows for point in self.tried)
        rows, label = (1000, "Dollars for 1,000 rows") if self.unit == "dollars" else (1, "Seconds a row")
        best = accumulate((point.score for point in self), max)
        axes.step([rows * point.cost for point in self], list(best), "#bbbbbb", where="post", zorder=1)
        others = [point for point in self.tried if point not in (self.original, self.chosen)]
        groups = {"other candidates": ("#999999", others), "the graph as it was": ("#d55e00", [self.original])}
        for name, (colour, points) in (
            groups | ({"chosen": ("#0072b2", [self.chosen])} if self.chosen else {})
        ).items():
            areas = [15 + 100 * point.rows / most for point in points]
            axes.scatter([rows * p.cost for p in points], [p.score for p in points], areas, colour, label=name)
        for number, point in enumerate(self):
            axes.annotate(str(number), (rows * point.cost, point.score), xytext=(-12, 6), textcoords="offset points")
        costs = [point.cost for point in self.tried]
        if max(costs) > 10 * min(costs) > 0:
            axes.set_xscale("log")
            axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_locator=ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.set(title="Score against cost (a larger dot ran more rows)", xlabel=label, ylabel="Validation score")
        axes.margins(0.08)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
