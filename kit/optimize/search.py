"""Running any optimizer so that outages, budgets and late predictors are handled alike."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from statistics import fmean
from typing import Any

import dspy

from kit import context
from kit.bridge.outcome import Outcome
from kit.errors import Halt, KitError
from kit.evaluation.metric import PASS_MARK
from kit.evaluation.program import GraphProgram
from kit.evaluation.runner import Runner, task_lm
from kit.models.budget import BudgetExceeded
from kit.models.replay import replayable
from kit.models.retries import supervised
from kit.optimize import optimizers
from kit.optimize.budget_reserve import BudgetReserve
from kit.optimize.cost.goal import Goal
from kit.optimize.cost.optimizer import ModelRace
from kit.optimize.cost.selection import holds
from kit.optimize.finetune import Finetune
from kit.optimize.protection import GroupGuard, Grouping, Scored
from kit.optimize.race import Race
from kit.optimize.result import changed_options
from kit.optimize.scoreboard import Scoreboard
from kit.optimize.splits import Splits

MAX_SEARCHES = 2


class Search:
    def __init__(self, optimizer: Any, settings: optimizers.Settings, goal: Goal) -> None:
        self.settings, self.goal = settings, goal
        self.scoreboard = Scoreboard(settings.metric, settings.threshold or PASS_MARK)
        is_own = isinstance(optimizer, str) and optimizer.lower() in ("race", "finetune")
        watched = settings if is_own else dataclasses.replace(settings, metric=self.scoreboard.watched)
        self.optimizer = optimizers.build(optimizer, watched)
        if isinstance(self.optimizer, Finetune):
            self.optimizer.seek(goal)
        elif goal.models or goal.is_cost:
            self.optimizer = ModelRace(self.optimizer, goal)
        self.grouping = Grouping()
        self.selection_score: float | None = None
        self.stopped: str | None = None
        self.notes: list[str] = []

    def run(self, student: GraphProgram, splits: Splits, per_row: dict[str, Any]) -> GraphProgram:
        """The best program found. `student` takes on the predictors that turn up on the way."""
        rows_to_follow = len(splits.test) or (0 if isinstance(self.optimizer, Race) else len(splits.val))
        reserve = BudgetReserve(
            rows_to_follow, self.settings.workers, {name: cost or 0 for name, cost in per_row.items()}
        )
        catalog = student.catalog
        for _ in range(MAX_SEARCHES):
            student.take_on([])
            with catalog.discovering():
                tuned = self._once(student, splits, reserve)
            # Better prompts can open a branch that the uncompiled graph never took.
            if self.stopped or not catalog.late:
                break
        self._take_notes(reserve)
        if self.goal.point is None:
            tuned = self._guarded(student, tuned, splits, reserve)
        if isinstance(self.optimizer, ModelRace):
            tuned = self.optimizer.settled(student, tuned)
            if self.goal.point is not None:
                self.selection_score = self.optimizer.selection_score
        for trainer in optimizers.trainers(self.optimizer):
            self.notes += trainer.notes_on(tuned)
            self.stopped = self.stopped or trainer.stopped
        return tuned.narrowed() if student.space else tuned

    def _guarded(
        self, student: GraphProgram, tuned: GraphProgram, splits: Splits, reserve: BudgetReserve
    ) -> GraphProgram:
        """Race's winner is checked on every group. Another optimizer's stands, unless a group is protected."""
        finalists = [Scored.of(*each) for each in getattr(self.optimizer, "finalists", ())]
        is_changed = tuned.binding().tunings != student.binding().tunings or changed_options(student, tuned)
        if not is_changed or not (self.grouping.protected or (finalists and self.grouping.columns)):
            return tuned
        uncompiled, winner, *others = finalists or (Scored(student.deepcopy()), Scored(tuned))
        guard = GroupGuard(uncompiled, splits.val, self.grouping, Runner(self.settings.metric, self.settings.workers))
        tolerance = self.goal.tolerance
        is_useful = None if tolerance is None else lambda other: holds(guard.gaps(other), tolerance)
        try:
            with supervised(), context.using(row_gate=reserve.gate):
                chosen = guard.choose(winner, others, is_useful)
        except Halt as halt:
            if not isinstance(halt.error, BudgetExceeded):
                raise
            self.stopped = self.stopped or str(halt.error)
            chosen = uncompiled if self.grouping.protected else winner
            ending = ", so nothing was changed" if self.grouping.protected else ""
            guard.notes.append(f"The budget ran out before the winner was checked on each group{ending}.")
        self.notes += guard.notes
        if chosen is winner:
            return tuned
        self.selection_score = fmean(chosen.scores.values()) if chosen.scores else None
        return chosen.program

    def _once(self, student: GraphProgram, splits: Splits, reserve: BudgetReserve) -> GraphProgram:
        try:
            with supervised(), replayable(), self._around_rows(reserve), redirect_stdout(sys.stderr):
                tuned = optimizers.run(self.optimizer, student.deepcopy(), splits)
        except Halt as halt:
            if not isinstance(halt.error, BudgetExceeded):
                raise
            self.stopped = str(halt.error)
            return self.scoreboard.best(fallback=student.deepcopy())
        if not isinstance(tuned, GraphProgram):
            name = type(self.optimizer).__name__
            raise KitError(f"{name} returned a {type(tuned).__name__}, not a tuned copy of the graph. Choose another.")
        tuned.saved()  # Refuses what could be tested but not served.
        if isinstance(self.optimizer, Race) and self.optimizer.stopped:
            self.stopped = str(self.optimizer.stopped)
        return tuned

    @contextmanager
    def _around_rows(self, reserve: BudgetReserve) -> Iterator[None]:
        """A stock optimizer names its teacher and its samples in DSPy's settings, which only some call sites follow."""
        override, task = context.current().lm, task_lm()
        teacher = (getattr(self.optimizer, "teacher_settings", None) or {}).get("lm")

        def gate(run_row: Callable[[], Outcome]) -> Outcome:
            lm = dspy.settings.lm
            is_teacher = teacher and lm is not task and lm.model == teacher.model
            sample = lm.kwargs.get("rollout_id") if lm and lm is not task else None
            with context.using(lm=lm if override or is_teacher else None), replayable(sample or 0):
                return reserve.gate(run_row)

        if isinstance(self.optimizer, Race):
            with context.using(row_gate=reserve.gate):
                yield
        else:  # Its own calls, such as for new instructions, go to the models that it was given.
            with dspy.context(lm=task), context.using(lm=None, row_gate=gate):
                yield

    def _take_notes(self, reserve: BudgetReserve) -> None:
        failures = reserve.crashes + self.scoreboard.failures
        if isinstance(self.optimizer, Race):
            self.selection_score = self.optimizer.selection_score
            self.notes += self.optimizer.notes
        elif failures and not self.scoreboard.bootstrapped and "teacher_settings" in vars(self.optimizer):
            cause, count = failures.most_common(1)[0]
            self.notes.append(
                f"No training run passed, so no demo was bootstrapped. The commonest failure ({count} times): {cause}"
            )
