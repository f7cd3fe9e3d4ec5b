"""Watching every row of a search, whatever the optimizer: holding back budget and remembering the best so far."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import dspy

from kit import context
from kit.bridge.outcome import outcome_of
from kit.bridge.program import GraphProgram
from kit.errors import Halt
from kit.evaluation.metric import PASS_MARK, Metric, grade
from kit.evaluation.rows import cause_of
from kit.evaluation.statistics import mean_interval
from kit.models.budget import BudgetExceeded
from kit.models.meter import meter
from kit.models.retries import describe, with_retries

MARGIN = 1.15
RECENT_ROWS = 20


class Reserve:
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

    def gate(self, run_row: Callable[[], dspy.Prediction]) -> dspy.Prediction:
        self._admit()
        started = time.perf_counter()
        with meter() as spent:
            try:
                return with_retries(run_row)
            except Exception as error:
                self.crashes[cause_of(describe(error))] += 1
                raise
            finally:
                amounts = {name: getattr(spent.usage.total, name) for name in ("calls", "tokens", "dollars")}
                self._learn(amounts | {"seconds": (time.perf_counter() - started) / self._workers})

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


@dataclass
class Scoreboard:
    """Sees a stock optimizer's scores through its metric, since it keeps none when it is cut short."""

    metric: Metric
    threshold: float = PASS_MARK
    bootstrapped: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    _scores: dict[Any, tuple[GraphProgram, dict[int, float]]] = field(default_factory=dict)

    def watched(
        self, example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
    ) -> Any:
        result = with_retries(lambda: grade(self.metric, example, prediction, trace, pred_name, pred_trace))
        if trace is not None and pred_name is None:
            self.bootstrapped += result.score >= self.threshold
            self.failures[result.feedback or "The metric gave a score below the pass mark."] += 1
        elif pred_name is None:
            program = outcome_of(prediction).program
            key = tuple((p.signature.instructions, *map(id, p.demos)) for p in program.predictors())
            if key not in self._scores:
                self._scores.setdefault(key, (program.deepcopy(), {}))
            self._scores[key][1][id(example)] = result.score
        return result

    def best(self, fallback: GraphProgram) -> GraphProgram:
        """The candidate whose score has the highest lower bound, so that a few lucky rows do not win."""
        ranked = [(mean_interval(scores.values())[0], program) for program, scores in self._scores.values() if scores]
        return max(ranked, key=lambda pair: pair[0], default=(0, fallback))[1]
