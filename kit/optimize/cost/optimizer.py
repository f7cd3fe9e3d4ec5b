"""Race, with a model for each call site and either goal."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import dspy

from kit import context
from kit.errors import KitError
from kit.evaluation.costs import Unit, cost_unit
from kit.evaluation.program import GraphProgram
from kit.evaluation.runner import Runner
from kit.models.settings import price_of
from kit.models.usage import Usage
from kit.optimize.cost.frontier import Frontier, Point
from kit.optimize.cost.goal import PRICE_MEND, Goal
from kit.optimize.cost.proposals import ModelProposer
from kit.optimize.cost.selection import MOST_ROWS, CostSelection
from kit.optimize.race import Race
from kit.optimize.race.allowance import Allowance
from kit.optimize.race.candidates import Candidate, describe
from kit.optimize.race.coverage import Demo
from kit.optimize.race.optimizer import FINALISTS, ONLY_LUCK
from kit.optimize.race.proposals import Proposer
from kit.optimize.race.selection import Selection
from kit.optimize.splits import held_out_count

PASSES = 11  # Over the validation rows, in a search by cost.
FEWEST_ROWS = 200
ROWS_A_MODEL = 0.2  # In a search by score, each model adds this share to the allowance.


class ModelRace(Race):
    def __init__(self, race: Any, goal: Goal) -> None:
        if not isinstance(race, Race):
            raise KitError('Only Race and finetune can take `models` or seek `goal="cost"`. Leave `optimizer` out.')
        self.__dict__.update(vars(race))
        self.goal = goal
        self.frontier: Frontier | None = None
        self.unit: Unit = "dollars"
        self._left_out: list[str] = []
        if not goal.is_cost:  # For cost, the graph as it is teaches: its score is the one to hold.
            self.teacher_lm = self.teacher_lm or goal.strongest_first[0]

    def price_in(self, probe: Usage) -> None:
        """Choose the unit of cost, from what the graph's first rows used."""
        if not self.goal.is_cost:
            return
        if (unit := cost_unit([probe.total])) is None:
            name = next(name for name, usage in probe.by_model.items() if usage.total.dollars is None)
            raise KitError(f"The price of {name} is unknown, so no saving can be measured. {PRICE_MEND}")
        self.unit = unit
        self._left_out = [lm.model for lm in self.goal.models if unit == "seconds" and any(price_of(lm) or ())]

    def settled(self, student: GraphProgram, tuned: GraphProgram) -> GraphProgram:
        """The program to test: the caller's point, or else `tuned`, which the check on groups may have chosen."""
        frontier, number = self.frontier, self.goal.point
        if number is not None:
            if not frontier or number >= len(frontier):
                raise KitError(f"There is no point {number}. The frontier is:\n{frontier or 'empty'}")
            tuned, self.selection_score = frontier[number].program, frontier[number].score
        if frontier:
            tunings = tuned.binding().tunings
            frontier.chosen = next((point for point in frontier if point.program.binding().tunings == tunings), None)
        # With `lm=`, that model answered wherever the program names none. It must do so when served, too.
        lm, unchanged = context.current().lm, student.binding().tunings
        for program in [tuned, *(point.program for point in frontier or ())] if lm and self.goal.models else ():
            for stand_in in program.predictors() if program.binding().tunings != unchanged else ():
                stand_in.lm = stand_in.lm or lm
        return tuned

    def planned_rows(self, train_count: int, val_count: int, student: dspy.Module | None = None) -> int:
        if self.rows is None and self.goal.is_cost:
            return max(FEWEST_ROWS, PASSES * min(val_count or held_out_count(train_count), MOST_ROWS))
        more = 0 if self.rows else ROWS_A_MODEL * len(self.goal.models)
        return round((1 + more) * super().planned_rows(train_count, val_count, student))

    def _selection(
        self, student: dspy.Module, rows: Sequence[Demo], runner: Runner, base: Proposer, allowance: Allowance
    ) -> Selection:
        proposer = ModelProposer(base, [lm for lm in self.goal.models if lm.model not in self._left_out])
        if self.goal.tolerance is None:
            return Selection(student, rows, runner, proposer, allowance)
        return CostSelection(student, rows, runner, proposer, allowance, self.goal.tolerance, self.unit)

    def _conclude(self, student: dspy.Module, selection: Selection | None, winner: Candidate | None) -> dspy.Module:
        tuned, self.frontier = super()._conclude(student, selection, winner), None
        if self._left_out:
            self.notes.append(f"The graph is free to run, so {', '.join(self._left_out)} could not make it cheaper.")
        if not isinstance(selection, CostSelection) or not selection.candidates:
            return tuned
        uncompiled, winner = selection.candidates[0], selection.best_so_far()
        if winner is uncompiled and any(row.status == "ok" for row in uncompiled.rows) and not self.stopped:
            mend = "Raise `tolerance`, or offer other `models`." if self.goal.models else "Offer cheaper `models`."
            self.notes = [note for note in self.notes if note != ONLY_LUCK]
            self.notes.append(f"No cheaper program held the score on the validation rows. {mend}")

        def point(each: Candidate) -> Point:
            score = min(max(uncompiled.score + fmean(each.gaps_to(uncompiled)), 0), 1)
            name = "the graph as it was" if each is uncompiled else describe(each.prompts)
            return Point(name, score, selection.costs.of(each), len(each.rows), each.program(student))

        points = {each: point(each) for each in selection.candidates}
        finalists = [uncompiled, *selection.proven()][:FINALISTS]
        self.finalists = [(points[each].program, each.rows) for each in finalists]
        self.frontier = Frontier(points.values(), points[uncompiled], [points[each] for each in finalists], self.unit)
        return tuned
