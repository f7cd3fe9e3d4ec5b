"""The race itself: rounds of a few rows each, spent on the candidates most likely to overtake the leader."""

from collections.abc import Sequence

import dspy

from kit.evaluation.runner import Runner
from kit.optimize.race.allowance import Allowance
from kit.optimize.race.candidates import Candidate, with_prompts
from kit.optimize.race.coverage import Demo
from kit.optimize.race.proposals import Proposer
from kit.optimize.race.score_model import ScoreModel

SMALLEST_BATCH = 6
BATCHES = 30  # In a whole allowance.
CHALLENGERS_A_ROUND = 2
HORIZON = 2  # The batches over which a challenger's expected gain is judged.
LAST_ENTRY = 0.2  # With less of the allowance left, a newcomer could not prove itself.
EARLIEST_FINISH = 0.7
AGREEMENT = 0.03
ROWS_FOR_A_TIE = 80  # On few rows, two candidates may tie only because all are easy or all hard.
CHEAPER = 0.8


class Selection:
    def __init__(
        self, student: dspy.Module, rows: Sequence[Demo], runner: Runner, proposer: Proposer, allowance: Allowance
    ) -> None:
        self.candidates: list[Candidate] = []  # In order of entry, so the uncompiled program is first.
        self._student, self._rows, self._runner = student, rows, runner
        self._proposer, self._allowance = proposer, allowance
        self._batch = max(SMALLEST_BATCH, min(allowance.rows // BATCHES, len(rows) // 4))
        self._round = 1

    def run(self) -> None:
        for candidate in self._proposer.first_candidates(self.candidates):
            if self._unseen([candidate]) and (len(self.candidates) < 2 or self._allowance.left > 0):
                self._advance(candidate)
        while self._allowance.left > 0 and self._run_round():
            pass
        self._settle_tie()

    def winner(self) -> Candidate:
        """The leader, unless the uncompiled program or a cheaper prompt did as well on the same rows."""
        leader = self._ranked(ScoreModel(self.candidates))[0]
        equals = (c for c in self._not_behind(leader) if c is self.candidates[0] or len(c.rows) >= len(leader.rows))
        return next(equals, leader)

    def _run_round(self) -> bool:
        model = ScoreModel(self.candidates)
        ranked = self._ranked(model)
        leader, challengers = ranked[0], ranked[1:]
        share_left = self._allowance.left / self._allowance.rows
        if not challengers or (share_left < EARLIEST_FINISH and self._all_agree_with(leader)):
            return False
        if share_left > LAST_ENTRY:
            missed = [self._rows[at] for at, row in enumerate(leader.rows) if row.score < leader.score]
            challengers += self._unseen(self._proposer.variations(ranked, model, missed))
            model = ScoreModel([leader, *challengers])
        challengers = [
            challenger for challenger in challengers if min(len(challenger.rows), len(leader.rows)) < len(self._rows)
        ]
        challengers.sort(key=lambda challenger: -model.expected_gain(challenger, leader, HORIZON * self._batch))
        self._round += 1
        for challenger in challengers[:CHALLENGERS_A_ROUND]:
            if len(leader.rows) <= len(challenger.rows) and self._can_run(leader):
                self._advance(leader)
            if len(challenger.rows) < len(leader.rows) and self._can_run(challenger):
                self._advance(challenger)
        return bool(challengers)

    def _all_agree_with(self, leader: Candidate) -> bool:
        """Whether the tuned candidates score so alike, row by row, that choosing among them could gain little."""
        gaps = [
            gap for candidate in self.candidates[1:] if candidate is not leader for gap in leader.gaps_to(candidate)
        ]
        return sum(map(abs, gaps)) + 1 < AGREEMENT * len(gaps)

    def _settle_tie(self) -> None:
        """Run the uncompiled program, then each cheaper prompt, beside the leader until it falls behind or holds."""
        leader = self._ranked(ScoreModel(self.candidates))[0]
        self._round += 1
        for candidate in self._not_behind(leader):
            while leader.lead_over(candidate) <= 0:
                if not self._test_tie(candidate, leader):
                    return

    def _test_tie(self, candidate: Candidate, leader: Candidate) -> bool:
        """Run one more batch, or return False if the tie must stand."""
        if len(candidate.rows) < len(leader.rows):
            if candidate is not self.candidates[0] and self._allowance.left < -self._batch:
                return False
            self._advance(candidate)
        elif candidate is not leader and len(leader.rows) < ROWS_FOR_A_TIE and self._can_run(leader):
            self._advance(leader)
        else:
            return False
        return True

    def _not_behind(self, leader: Candidate) -> list[Candidate]:
        uncompiled, *others = self.candidates
        size = self._allowance.size
        cheaper = sorted((candidate for candidate in others if size(candidate) < CHEAPER * size(leader)), key=size)
        return [candidate for candidate in (uncompiled, *cheaper) if leader.lead_over(candidate) <= 0]

    def _ranked(self, model: ScoreModel) -> list[Candidate]:
        return sorted(self.candidates, key=model.estimate, reverse=True)

    def _can_run(self, candidate: Candidate) -> bool:
        return len(candidate.rows) < len(self._rows) and self._allowance.left > 0

    def _unseen(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        known = {tuple(candidate.prompts.values()): candidate for candidate in self.candidates}
        return [c for c in candidates if known.setdefault(tuple(c.prompts.values()), c) is c]

    def _advance(self, candidate: Candidate) -> None:
        """Run one candidate's next rows together: they share a prefix, and no call is in flight twice."""
        examples = [row.example for row in self._rows[len(candidate.rows) : len(candidate.rows) + self._batch]]
        if self.candidates and not candidate.rows:
            candidate.name = f"#{len(self.candidates)} {candidate.name}"
        rows = self._runner.run(with_prompts(self._student, candidate.prompts), examples, label=candidate.name)
        if not candidate.rows:
            self.candidates.append(candidate)
        candidate.rows += rows
        candidate.scores += [row.score for row in rows]
        candidate.progress.append((self._round, len(candidate.rows), candidate.score))
        self._allowance.charge(candidate, rows)
