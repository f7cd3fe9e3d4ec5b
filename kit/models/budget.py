"""A hard cap on what model calls may spend."""

import math
import time
from collections.abc import Callable, Iterator
from numbers import Real
from types import TracebackType

from kit import context
from kit.errors import Halt, KitError
from kit.models.gateway import admit as admit
from kit.models.gateway import budget_lock as _lock
from kit.models.hooks import install
from kit.models.prices import Price
from kit.models.usage import Call, Usage, format_dollars


class BudgetError(KitError):
    """A budget refused a model call."""

    budget: Budget | None = None


class BudgetExceeded(BudgetError):
    """A cap was reached. The replies so far are cached, so a rerun pays only for the rest."""


class Budget:
    """Caps `calls` exactly, and `tokens`, `dollars` and `seconds` to within the calls in flight.

    Every request sent counts against `calls`, retries included; replies from the cache are free. `seconds` is the
    time spent inside the budget's `with` blocks.
    """

    def __init__(
        self,
        calls: int | None = None,
        tokens: int | None = None,
        dollars: float | None = None,
        seconds: float | None = None,
    ) -> None:
        self.calls, self.tokens, self.dollars, self.seconds = calls, tokens, dollars, seconds
        for name, cap in self._caps().items():
            if isinstance(cap, bool) or not isinstance(cap, Real) or not 0 <= float(cap) < math.inf:
                raise KitError(f"Budget({name}={cap!r}) needs a number, zero or more. Leave it out for no cap.")
        self.spent = Usage()
        self._requests = 0
        self._open_blocks = 0
        self._opened_at = 0.0
        self._earlier_seconds = 0.0

    def __enter__(self) -> Budget:
        install()
        budgets = context.current().budgets
        context.enter(budgets=budgets if self in budgets else (*budgets, self))
        with _lock:
            if not self._open_blocks:
                self._opened_at = time.monotonic()
            self._open_blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with _lock:
            self._earlier_seconds = self._elapsed() if self._open_blocks == 1 else self._earlier_seconds
            self._open_blocks -= 1
        context.leave()
        # Another budget's halt stays a halt, or a node between the two blocks could swallow it.
        if self not in context.current().budgets:
            for refusal in _refusals(error):
                if refusal.budget is self:
                    raise refusal from None

    def remaining(self) -> dict[str, float | None]:
        """What is left of each cap: None where there is no cap, and zero where the spending is unknown."""
        with _lock:
            used = self._used()
        left = {name: 0 if (spent := used[name]) is None else max(0, cap - spent) for name, cap in self._caps().items()}
        return {name: left.get(name) for name in used}

    def record(self, call: Call) -> None:
        with _lock:
            self.spent += Usage.of([call])

    def take_call(self) -> None:
        self._requests += 1

    def ask_elsewhere(self, model: str, find_price: Callable[[], Price | None]) -> BudgetError | None:
        """For a budget whose caps another process keeps. No lock is held, so it may wait for the answer."""
        return None

    def _caps(self) -> dict[str, float]:
        caps = {"calls": self.calls, "tokens": self.tokens, "dollars": self.dollars, "seconds": self.seconds}
        return {name: cap for name, cap in caps.items() if cap is not None}

    def _elapsed(self) -> float:
        return self._earlier_seconds + (time.monotonic() - self._opened_at if self._open_blocks else 0)

    def _used(self) -> dict[str, float | None]:
        billed = self.spent.billed
        return {"calls": self._requests, "tokens": billed.tokens, "dollars": billed.dollars, "seconds": self._elapsed()}

    def refusal(self, model: str, price: Price | None) -> BudgetError | None:
        if self.dollars is not None and price is None:
            return BudgetError(
                f"A dollar cap cannot be kept, because the price of {model} is unknown. Cap calls or tokens instead, "
                f"or state dollars per million input and output tokens: --price 0.15 0.60, "
                f"kit.lm(..., price=(0.15, 0.60)) or kit.models.prices.set_price({model!r}, 0.15, 0.60)."
            )
        used = self._used()
        for name, cap in self._caps().items():
            spent = used[name]
            if name == "dollars" and price == (0, 0):
                continue
            if spent is None:
                silent = [model for model, usage in self.spent.by_model.items() if getattr(usage, name) is None]
                return BudgetError(
                    f"A cap on {name} cannot be kept, because {', '.join(silent)} reported no token counts. "
                    "Cap calls or seconds instead."
                )
            if spent + 1 > cap if name == "calls" else spent >= cap:
                limit = format_dollars(cap) if name == "dollars" else f"{cap:,} {name}"
                return BudgetExceeded(f"The budget of {limit} is used up. Raise it and run again to carry on.")
        return None

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={cap!r}' for name, cap in self._caps().items())})"

    def __deepcopy__(self, memo: object) -> Budget:
        return self  # a copy would double the money


def _refusals(error: BaseException | None) -> Iterator[BudgetError]:
    if isinstance(error, Halt) and isinstance(error.error, BudgetError):
        yield error.error
    elif isinstance(error, BaseExceptionGroup):  # task groups, and so `dspy.streamify`, wrap what they catch
        for member in error.exceptions:
            yield from _refusals(member)
