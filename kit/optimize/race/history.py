"""The record of a race."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kit.optimize.race import plots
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
        columns = [name for name in Entry.__dataclass_fields__ if name not in ("name", "progress")]
        return [
            {"name": entry.name, "winner": entry.dropped is None} | {name: getattr(entry, name) for name in columns}
            for entry in self
        ]

    def draw_race(self, figure: Figure) -> None:
        plots.draw_race(self, figure)

    def draw_costs(self, figure: Figure) -> None:
        plots.draw_costs(self, figure)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
