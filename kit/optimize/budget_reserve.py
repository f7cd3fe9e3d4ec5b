"""Holding back enough of a budget for the test, whatever the optimizer."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from kit import context
from kit.bridge.outcome import Outcome
from kit.errors import Halt
from kit.evaluation.rows import cause_of
from kit.models.budget import BudgetExceeded
from kit.models.meter import meter
from kit.models.retries import describe
from kit.models.usage import USER_NODE, Usage

MARGIN = 1.15
RECENT_ROWS = 20


class BudgetReserve:
    """Ends the search while the budget can still pay for the rows that must follow it.

    Demos make rows dearer, so the price of a row is the highest average over any stretch of the search so far.
    """

    def __init__(self, rows: int, workers: int, per_row: dict[str, float]) -> None:
        self._budgets, self._rows, self._workers = context.current().budgets, rows, workers
        self._price = dict(per_row)
        self._recent: defaultdict[str, list[float]] = defaultdict(list)
        self._in_flight = 0
        self._lock = threading.Lock()
        self.crashes: Counter[str] = Counter()

    def gate(self, run_row: Callable[[], Outcome]) -> Outcome:
        self._admit()
        started, usage = time.perf_counter(), Usage()
        try:
            with meter() as spent:
                outcome = run_row()
            usage = (outcome.usage or usage) + spent.usage.by_node.get(USER_NODE, Usage())
        finally:
            amounts = {name: getattr(usage.total, name) for name in ("calls", "tokens", "dollars")}
            self._learn(amounts | {"seconds": (time.perf_counter() - started) / self._workers})
        if outcome.error:
            self.crashes[cause_of(describe(outcome.error))] += 1
        return outcome

    def _admit(self) -> None:
        with self._lock:
            for name, left in (cap for budget in self._budgets for cap in budget.remaining().items()):
                if left is not None and left < self._price.get(name, 0) * (MARGIN * self._rows + self._in_flight + 1):
                    raise Halt(BudgetExceeded(f"The search stopped early, to keep enough of the {name} for the test."))
            self._in_flight += 1

    def _learn(self, amounts: dict[str, Any]) -> None:
        with self._lock:
            self._in_flight -= 1
            for name, amount in amounts.items():
                recent = self._recent[name] = [*self._recent[name][-RECENT_ROWS + 1 :], amount or 0]
                # Calls vary from row to row; tokens and dollars jump with each candidate, so one row must be heeded.
                price = fmean(recent) if name in ("calls", "seconds") else max(fmean(recent[-3:]), fmean(recent))
                self._price[name] = max(self._price.get(name, 0), price)
