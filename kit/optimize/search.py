"""Running any optimizer so that outages, budgets and late predictors are handled alike."""

import dataclasses
import sys
from contextlib import redirect_stdout
from typing import Any

from kit import context
from kit.bridge.program import GraphProgram
from kit.errors import Halt, KitError
from kit.evaluation.metric import PASS_MARK
from kit.models.budget import BudgetExceeded
from kit.models.replay import replayable
from kit.models.retries import supervised
from kit.optimize import optimizers
from kit.optimize.race import Race
from kit.optimize.splits import Splits
from kit.optimize.steward import Reserve, Scoreboard

MAX_SEARCHES = 2


class Search:
    def __init__(self, optimizer: Any, settings: optimizers.Settings) -> None:
        self.workers = settings.workers
        self.scoreboard = Scoreboard(settings.metric, settings.threshold or PASS_MARK)
        is_race = isinstance(optimizer, str) and optimizer.lower() == "race"
        watched = settings if is_race else dataclasses.replace(settings, metric=self.scoreboard.watched)
        self.optimizer = optimizers.build(optimizer, watched)
        self.selection_score: float | None = None
        self.stopped: str | None = None
        self.notes: list[str] = []

    def run(self, student: GraphProgram, splits: Splits, per_row: dict[str, Any]) -> GraphProgram:
        """The best program found. `student` takes on the predictors that turn up on the way."""
        rows_to_follow = len(splits.test) or (0 if isinstance(self.optimizer, Race) else len(splits.val))
        reserve = Reserve(rows_to_follow, self.workers, {name: cost or 0 for name, cost in per_row.items()})
        catalog = student.binding.catalog
        for _ in range(MAX_SEARCHES):
            student.explore([], 1)
            with catalog.discovering():
                tuned = self._once(student, splits, reserve)
            # Better prompts can open a branch that the uncompiled graph never took.
            if self.stopped or not catalog.late:
                break
        self._take_notes(reserve)
        return tuned

    def _once(self, student: GraphProgram, splits: Splits, reserve: Reserve) -> GraphProgram:
        copy = elsewhere.adopt(student) if (elsewhere := context.current().placement) else student.deepcopy()
        try:
            with supervised(), replayable(), context.using(row_gate=reserve.gate), redirect_stdout(sys.stderr):
                tuned = optimizers.run(self.optimizer, copy, splits)
        except Halt as halt:
            if not isinstance(halt.error, BudgetExceeded):
                raise
            self.stopped = str(halt.error)
            return self.scoreboard.best(fallback=student.deepcopy())
        if not isinstance(tuned, GraphProgram):
            name = type(self.optimizer).__name__
            raise KitError(f"{name} returned a {type(tuned).__name__}, not a tuned copy of the graph. Choose another.")
        if isinstance(self.optimizer, Race) and self.optimizer.stopped:
            self.stopped = str(self.optimizer.stopped)
        return tuned

    def _take_notes(self, reserve: Reserve) -> None:
        failures = reserve.crashes + self.scoreboard.failures
        if isinstance(self.optimizer, Race):
            self.selection_score, self.notes = self.optimizer.selection_score, list(self.optimizer.notes)
        elif failures and not self.scoreboard.bootstrapped and "teacher_settings" in vars(self.optimizer):
            cause, count = failures.most_common(1)[0]
            self.notes.append(
                f"No training run passed, so no demo was bootstrapped. The commonest failure ({count} times): {cause}"
            )
