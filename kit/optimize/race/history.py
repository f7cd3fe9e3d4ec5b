"""The record of a race, and its two pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kit.optimize.race.candidates import Candidate
from kit.optimize.race.score_model import ScoreModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Entry:
    """One candidate's race."""

    name: str
    rows: int
    score: float  # The mean over the rows that it ran.
    estimate: float  # Comparable between candidates: it allows for how few and how hard those rows were.
    tokens: float | None  # A row, replayed calls included.
    dollars: float | None
    dropped: int | None  # The last round that it ran in. None for the winner.
    progress: tuple[tuple[int, float], ...]  # Rows seen and mean score, after each batch.


class History(list[Entry]):
    """The candidates in order of entry, the uncompiled program first."""

    @classmethod
    def of(cls, candidates: Sequence[Candidate], winner: Candidate) -> History:
        model = ScoreModel(candidates)
        return cls(
            Entry(
                name=candidate.name,
                rows=len(candidate.rows),
                score=candidate.score,
                estimate=min(max(model.estimate(candidate), 0.0), 1.0),
                tokens=_mean([row.usage.total.tokens for row in candidate.rows]),
                dollars=_mean([row.usage.total.dollars for row in candidate.rows]),
                dropped=None if candidate is winner else candidate.progress[-1][0],
                progress=tuple((rows, score) for _, rows, score in candidate.progress),
            )
            for candidate in candidates
        )

    def table(self) -> list[dict[str, Any]]:
        return [{name: value for name, value in vars(entry).items() if name != "progress"} for entry in self]

    def draw_race(self, figure: Figure) -> None:
        """Each candidate's running score, ending where it was dropped."""
        axes = figure.subplots()
        for entry in self:
            axes.plot(*zip(*entry.progress, strict=True), marker="o", markersize=4, **_style(entry, self))
        axes.set(title="The race", xlabel="Validation rows run", ylabel="Mean score so far")
        _finish(axes)

    def draw_costs(self, figure: Figure) -> None:
        """Score against dollars a row, or tokens where the model has no price. A larger dot ran more rows."""
        axes = figure.subplots()
        priced = all(entry.dollars for entry in self)
        for entry in self:
            cost = entry.dollars if priced else entry.tokens
            if cost is not None:
                area = 20 + 150 * entry.rows / max(other.rows for other in self)
                axes.scatter(cost, entry.estimate, s=area, **_style(entry, self))
        unit = "Dollars" if priced else "Tokens"
        axes.set(title="Score against cost", xlabel=f"{unit} a row", ylabel="Estimated score")
        _finish(axes)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _style(entry: Entry, history: Sequence[Entry]) -> dict[str, Any]:
    if entry.dropped is None:
        name = entry.name[:60].replace("$", r"\$")  # Between two dollar signs, matplotlib reads mathematics.
        return {"color": "#0072b2", "zorder": 3, "label": f"winner: {name}"}
    if entry is history[0]:
        return {"color": "#d55e00", "zorder": 2, "label": entry.name}
    return {"color": "#999999", "zorder": 1, "alpha": 0.6}


def _finish(axes: Any) -> None:
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
