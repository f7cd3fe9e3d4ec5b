"""What a compile seeks, and among which models."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import dspy

from kit.bridge.tuning import ModelChoice
from kit.errors import KitError
from kit.evaluation.program import as_lms
from kit.models.settings import price_of

TOLERANCE = 0.02
PRICE_MEND = (
    "State it with `kit.lm(..., price=(IN, OUT))` or `kit.models.prices.set_price`. "
    "For a server of your own, `price=(0, 0)` or `--price 0 0` makes seconds the cost."
)


@dataclass(frozen=True)
class Goal:
    models: Sequence[dspy.BaseLM] = ()
    tolerance: float | None = None  # None when it is the score that is sought.
    point: int | None = None

    @classmethod
    def of(cls, goal: str, models: Iterable[Any] | None, tolerance: Any, point: Any) -> Goal:
        if goal not in ("score", "cost"):
            raise KitError(f'`goal` is "score" or "cost", not {goal!r}.')
        lms = as_lms(models)
        choices = Counter((lm.model, ModelChoice.of(lm).model_dump_json()) for lm in lms)
        if twice := [name for (name, _), count in choices.items() if count > 1]:
            raise KitError(f"Two of `models` are {twice[0]}, which a saved program could not tell apart. Keep one.")
        if goal == "score":
            if tolerance is not None or point is not None:
                raise KitError('`tolerance` and `point` are for `goal="cost"`. Add it, or --goal cost.')
            return cls(lms)
        tolerance = TOLERANCE if tolerance is None else tolerance
        if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < 1:
            raise KitError(f"`tolerance` is a share from 0 to below 1, such as 0.02 for two points, not {tolerance!r}.")
        if point is not None and (type(point) is not int or point < 0):
            raise KitError(f"`point` is a number from the frontier that a compile printed, not {point!r}.")
        if unpriced := [lm.model for lm in lms if price_of(lm) is None]:
            raise KitError(f"The price of {unpriced[0]} is unknown, so it cannot compete on cost. {PRICE_MEND}")
        return cls(lms, float(tolerance), point)

    @property
    def is_cost(self) -> bool:
        return self.tolerance is not None

    def params(self) -> dict[str, Any]:
        """For the record of a run."""
        params = {"models": ", ".join(lm.model for lm in self.models)} if self.models else {}
        return params | ({"goal": "cost", "tolerance": self.tolerance} if self.is_cost else {})

    @property
    def strongest_first(self) -> list[dspy.BaseLM]:
        """By price, and where that does not tell, in the order given."""
        prices = [price_of(lm) for lm in self.models]
        if None in prices:
            return list(self.models)
        return sorted(self.models, key=lambda lm: -math.fsum((price_of(lm) or ())[:2]))
