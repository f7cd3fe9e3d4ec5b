"""The race for cost. Rows go to the candidate whose saving, times its chance of holding the score, is largest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import NormalDist, fmean

import dspy

from kit.evaluation.costs import Unit
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.cost.blame import Blame
from kit.optimize.cost.cost_model import CostModel
from kit.optimize.cost.proposals import ModelProposer, named, on_model
from kit.optimize.race.allowance import Allowance
from kit.optimize.race.candidates import Candidate, Prompt
from kit.optimize.race.coverage import Demo
from kit.optimize.race.evidence import PROBABLY_AHEAD, is_settled, shows_gain
from kit.optimize.race.score_model import ScoreModel
from kit.optimize.race.selection import SMALLEST_BATCH, Selection

MOST_ROWS = 300  # Validation rows that a candidate must run.
BATCHES_A_PASS = 12
LEAST_SAVING = {"dollars": 0.02, "seconds": 0.1}  # Of the leader's cost. A smaller one could be noise.
LEAST_CHANCE = 0.03
MOST_CHANGES = 3  # Between a new candidate and its base.
HALF_A_ROW = 0.5  # A correction for continuity.
LONGEST_LIST = 80  # Unrun candidates that are weighed in a round.
PRIOR_ROWS, PRIOR_SPREAD = 10, 0.05  # For the variance of a row's difference.


def holds(gaps: Sequence[float], tolerance: float) -> bool:
    """No loss, or one that is within the tolerance by more than luck: the cheapest of many is often a lucky one."""
    return sum(gaps) >= -_allowed_loss(tolerance, fmean(gap**2 for gap in gaps), len(gaps)) - 1e-9


def _allowed_loss(tolerance: float, spread: float, rows: int) -> float:
    return max(0.0, tolerance * rows - PROBABLY_AHEAD * math.sqrt(spread * rows))


class CostSelection(Selection):
    _proposer: ModelProposer

    def __init__(
        self,
        student: dspy.Module,
        rows: Sequence[Demo],
        runner: Runner,
        proposer: ModelProposer,
        allowance: Allowance,
        tolerance: float,
        unit: Unit,
    ) -> None:
        super().__init__(student, rows[:MOST_ROWS], runner, proposer, allowance)
        self._batch = max(SMALLEST_BATCH, math.ceil(len(self._rows) / BATCHES_A_PASS))
        self._tolerance, self._spent = tolerance, allowance.rows - allowance.left
        self.costs = CostModel(
            unit,
            {site.name: site.node for site in student.sites},
            lambda name, prompt: allowance.size(Candidate("", {name: prompt})),
        )

    def run(self) -> Candidate:
        first, others = self._proposer.shapes()
        self._advance(uncompiled := Candidate("uncompiled", dict(first[0])))
        self._proposer.leave_out_own_model(uncompiled)
        self._blame = Blame(uncompiled, self._scores_at)
        self._shapes, models = [*first, *others], self._proposer.models
        self._entrants = {lm: [on_model(shape, lm) for shape in first] for lm in models[1:]}
        for entrant in self._unseen([each for entrants in self._entrants.values() for each in entrants]):
            if self._left >= len(self._rows):
                self._advance(entrant)
        likeliest = [on_model(others[0], lm) for lm in models]
        while likeliest := self._challengers(likeliest):
            self._round += 1
            if len(uncompiled.rows) <= len(likeliest[0].rows):
                self._advance(uncompiled)
            self._advance(likeliest[0])
        return self.best_so_far()

    def best_so_far(self) -> Candidate:
        return next(iter(self.proven()), self.candidates[0])

    def proven(self) -> list[Candidate]:
        """Those that save and have held the score, the cheapest first."""
        cost = self.costs.of(self.candidates[0])
        return sorted(
            (c for c in self.candidates[1:] if self._saves(c, cost) and self._is_proven(c)), key=self.costs.of
        )

    def _is_proven(self, candidate: Candidate) -> bool:
        gaps = candidate.gaps_to(self.candidates[0])
        if len(gaps) == len(self._rows):
            return holds(gaps, self._tolerance) and any(row.status == "ok" for row in candidate.rows)
        return is_settled(gaps) and shows_gain(gaps)

    def _saves(self, candidate: Candidate, cost: float) -> bool:
        return self.costs.of(candidate) < (1 - LEAST_SAVING[self.costs.unit]) * cost

    def _challengers(self, bases: Sequence[Candidate]) -> list[Candidate]:
        """The two most promising of those that are cheaper than the leader. New ones are changes of `bases`."""
        leader, rows = self.best_so_far(), len(self._rows)
        cost, options = self.costs.of(leader), self._options()
        raced = [c for c in self.candidates[1:] if 0 < rows - len(c.rows) <= self._left]
        evidence = [*self.candidates, *self._blame.checked()]
        caution = 1 + rows / max(self._left, rows)  # As the rows run out, there is less room to try another.
        best, allowed = [leader, *bases], {*options, *leader.prompts.items()}
        for _ in range(MOST_CHANGES if options else 1):
            changed = [Candidate("", base.prompts | {name: prompt}) for base in best[:3] for name, prompt in options]
            fresh = self._unseen([*(base for base in best if options and not base.rows), *changed])
            fresh = [c for c in fresh if allowed.issuperset(c.prompts.items()) and self._saves(c, cost)]
            fresh = self._proposer.sample(fresh, LONGEST_LIST)
            model = ScoreModel([*evidence, *fresh])
            chances = {c: self._chance(c, model) for c in (*raced, *fresh) if self._saves(c, cost)}
            worth = {c: chance**caution * (cost - self.costs.of(c)) for c, chance in chances.items()}
            best = sorted(worth, key=worth.__getitem__, reverse=True)[:2]
            if not best or best[0].rows:
                break
        return [each if each.rows else named(each.prompts) for each in best if chances[each] > LEAST_CHANCE]

    def _options(self) -> list[tuple[str, Prompt]]:
        """What a new candidate may have at each call site, while there are rows left for one to prove itself.

        A longer prompt must have helped its model. Otherwise each would be one more draw on the same rows' luck.
        """
        for candidate in self.candidates[1:]:
            if self._left >= len(self._rows):
                self._blame.examine(candidate)
        options = []
        for lm, name in product(self._proposer.models, self.candidates[0].prompts):
            plain, *taught = [self._known(each) for each in self._entrants.get(lm, self.candidates[:1])]
            has_helped = any(shows_gain(each.gaps_to(plain) or [0]) for each in taught)
            for prompt in dict.fromkeys(replace(shape[name], model=lm) for shape in self._shapes):
                if self._left < len(self._rows):
                    return []
                is_short = self.costs.size(name, prompt) <= self.costs.size(name, plain.prompts[name])
                if is_short or has_helped or self._blame.is_mended(name, prompt):
                    options += [(name, each) for each in self._proposer.with_shortcuts(name, prompt)]
        return options if self._left >= len(self._rows) else []

    def _chance(self, candidate: Candidate, model: ScoreModel) -> float:
        """That it holds the score once it has run every row."""
        gaps, rows = candidate.gaps_to(self.candidates[0]), len(self._rows)
        if sum(gaps) <= 0:
            gaps += self._blame.expected_gaps(candidate)[len(gaps) :]
        mean, variance = model.gap(candidate, self.candidates[0])
        spread = (sum(gap**2 for gap in gaps) + PRIOR_ROWS * PRIOR_SPREAD) / (len(gaps) + PRIOR_ROWS)
        unknown = max(1, rows - max(len(candidate.rows), self._blame.rows_known(candidate)))
        margin = sum(gaps) + (rows - len(gaps)) * mean + _allowed_loss(self._tolerance, spread, rows) + HALF_A_ROW
        return round(NormalDist().cdf(margin / math.sqrt(unknown**2 * variance + unknown * spread)), 9)

    @property
    def _left(self) -> float:
        """Rows, once the uncompiled program has run all of its own."""
        return self._allowance.rows - self._spent - (len(self._rows) - len(self.candidates[0].rows))

    def _scores_at(self, candidate: Candidate, positions: Sequence[int]) -> list[float]:
        return [row.score for row in self._run(candidate, [self._rows[at] for at in positions])]

    def _run(self, candidate: Candidate, batch: Sequence[Demo]) -> list[Row]:
        rows = super()._run(candidate, batch)
        self._spent += len(rows)
        self.costs.learn(candidate, rows)
        return rows
