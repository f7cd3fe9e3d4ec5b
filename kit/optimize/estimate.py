"""What a compile will cost, judged from the rows that found the predictors."""

from dataclasses import dataclass

from kit.evaluation import wording
from kit.models.usage import Usage

# A prompt with demos against one without. Four bootstrapped demos make about five times the text.
DEMO_GROWTH = 5


@dataclass
class CostEstimate:
    per_row: dict[str, float | None]
    search_rows: int | None
    test_rows: int
    growth: float = DEMO_GROWTH

    @classmethod
    def of(cls, probe: Usage, probed_rows: int, search_rows: int | None, test_rows: int) -> CostEstimate:
        amounts = {name: getattr(probe.total, name) for name in ("calls", "tokens", "dollars")}
        per_row = {name: None if amount is None else amount / probed_rows for name, amount in amounts.items()}
        return cls(per_row, search_rows, test_rows)

    def to_dict(self) -> dict[str, float | None]:
        with_demos = (self.search_rows or 0) + self.test_rows
        return {
            name: None
            if amount is None
            else amount * (self.test_rows + with_demos * (1 if name == "calls" else self.growth))
            for name, amount in self.per_row.items()
        }

    def __str__(self) -> str:
        scope = "for the test, plus a search of unknown length" if self.search_rows is None else "before any cache hit"
        return f"Estimate: about {wording.cost(self.to_dict(), ',.0f')}, {scope}."
