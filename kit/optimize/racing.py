"""The race itself: rounds of a few rows each, spent on the candidates most likely to overtake the leader."""

from collections.abc import Sequence

import dspy

from kit.evaluation.runner import Runner
from kit.optimize.allowance import Allowance
from kit.optimize.beliefs import Beliefs
from kit.optimize.candidates import Candidate, with_prompts
from kit.optimize.demos import Demo
from kit.optimize.proposals import Proposer

SMALLEST_BATCH = 6
BATCHES = 30  # In a whole allowance.
RIVALS_A_ROUND = 2
HORIZON = 2  # The batches over which a rival's promise is judged.
ENTRIES_CLOSE = 0.2  # With less of the allowance left, a newcomer could not prove itself.
EARLIEST_FINISH = 0.7
AGREEMENT = 0.03
ROWS_FOR_A_TIE = 80  # On few rows, two candidates may tie only because all are easy or all hard.
CHEAPER = 0.8


class Track:
    def __init__(
        self, student: dspy.Module, rows: Sequence[Demo], runner: Runner, proposer: Proposer, allowance: Allowance
    ) -> None:
        self.field: list[Candidate] = []  # In order of entry, so the uncompiled program is first.
        self._student, self._rows, self._runner = student, rows, runner
        self._proposer, self._allowance = proposer, allowance
        self._batch = max(SMALLEST_BATCH, min(allowance.rows // BATCHES, len(rows) // 4))
        self._round = 1

    def race(self) -> None:
        for candidate in self._proposer.openers(self.field):
            if self._unseen([candidate]) and (len(self.field) < 2 or self._allowance.left > 0):
                self._advance(candidate)
        while self._allowance.left > 0 and self._run_round():
            pass
        self._settle_tie()

    def winner(self) -> Candidate:
        """The leader, unless the uncompiled program or a cheaper prompt did as well on the same rows."""
        leader = self._ranked(Beliefs(self.field))[0]
        equals = (c for c in self._not_behind(leader) if c is self.field[0] or len(c.rows) >= len(leader.rows))
        return next(equals, leader)

    def _run_round(self) -> bool:
        beliefs = Beliefs(self.field)
        ranked = self._ranked(beliefs)
        leader, rivals = ranked[0], ranked[1:]
        share_left = self._allowance.left / self._allowance.rows
        if not rivals or (share_left < EARLIEST_FINISH and self._all_agree_with(leader)):
            return False
        if share_left > ENTRIES_CLOSE:
            missed = [self._rows[at] for at, row in enumerate(leader.rows) if row.score < leader.score]
            rivals += self._unseen(self._proposer.variations(ranked, beliefs, missed))
            beliefs = Beliefs([leader, *rivals])
        rivals = [rival for rival in rivals if min(len(rival.rows), len(leader.rows)) < len(self._rows)]
        rivals.sort(key=lambda rival: -beliefs.promise(rival, leader, HORIZON * self._batch))
        self._round += 1
        for rival in rivals[:RIVALS_A_ROUND]:
            if len(leader.rows) <= len(rival.rows) and self._can_run(leader):
                self._advance(leader)
            if len(rival.rows) < len(leader.rows) and self._can_run(rival):
                self._advance(rival)
        return bool(rivals)

    def _all_agree_with(self, leader: Candidate) -> bool:
        """Whether the tuned candidates score so alike, row by row, that choosing among them could gain little."""
        gaps = [gap for candidate in self.field[1:] if candidate is not leader for gap in leader.gaps_to(candidate)]
        return sum(map(abs, gaps)) + 1 < AGREEMENT * len(gaps)

    def _settle_tie(self) -> None:
        """Run the uncompiled program, then each cheaper prompt, beside the leader until it falls behind or holds."""
        leader = self._ranked(Beliefs(self.field))[0]
        self._round += 1
        for candidate in self._not_behind(leader):
            while leader.lead_over(candidate) <= 0:
                if not self._test_tie(candidate, leader):
                    return

    def _test_tie(self, candidate: Candidate, leader: Candidate) -> bool:
        """Run one more batch, or return False if the tie must stand."""
        if len(candidate.rows) < len(leader.rows):
            if candidate is not self.field[0] and self._allowance.left < -self._batch:
                return False
            self._advance(candidate)
        elif candidate is not leader and len(leader.rows) < ROWS_FOR_A_TIE and self._can_run(leader):
            self._advance(leader)
        else:
            return False
        return True

    def _not_behind(self, leader: Candidate) -> list[Candidate]:
        uncompiled, *others = self.field
        size = self._allowance.size
        cheaper = sorted((candidate for candidate in others if size(candidate) < CHEAPER * size(leader)), key=size)
        return [candidate for candidate in (uncompiled, *cheaper) if leader.lead_over(candidate) <= 0]

    def _ranked(self, beliefs: Beliefs) -> list[Candidate]:
        return sorted(self.field, key=beliefs.estimate, reverse=True)

    def _can_run(self, candidate: Candidate) -> bool:
        return len(candidate.rows) < len(self._rows) and self._allowance.left > 0

    def _unseen(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        known = {tuple(candidate.prompts.values()): candidate for candidate in self.field}
        return [c for c in candidates if known.setdefault(tuple(c.prompts.values()), c) is c]

    def _advance(self, candidate: Candidate) -> None:
        """Run one candidate's next rows together: they share a prefix, and no call is in flight twice."""
        examples = [row.example for row in self._rows[len(candidate.rows) : len(candidate.rows) + self._batch]]
        if self.field and not candidate.rows:
            candidate.name = f"#{len(self.field)} {candidate.name}"
        rows = self._runner.run(with_prompts(self._student, candidate.prompts), examples, label=candidate.name)
        if not candidate.rows:
            self.field.append(candidate)
        candidate.rows += rows
        candidate.progress.append((self._round, len(candidate.rows), candidate.score))
        self._allowance.charge(candidate, rows)
