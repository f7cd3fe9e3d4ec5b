"""The race itself: rounds of a few rows each for the likeliest candidates, then a check of the leader."""

from collections.abc import Sequence

import dspy

from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.race.allowance import Allowance
from kit.optimize.race.candidates import Candidate
from kit.optimize.race.coverage import Demo
from kit.optimize.race.evidence import ROWS_FOR_A_TIE, is_settled, shows_gain
from kit.optimize.race.proposals import Proposer
from kit.optimize.race.score_model import ScoreModel

SMALLEST_BATCH = 6
BATCHES = 30  # In a whole allowance.
CHALLENGERS_A_ROUND = 2
HORIZON = 2  # The batches over which a challenger's expected gain is judged.
AGREEMENT = 0.03
CHEAPER = 0.8
LEAST_GAIN = 0.001  # To be expected of a round, once the leader has a pool and its rows are dear.
# Shares of the allowance.
EARLIEST_FINISH = 0.7
FIRST_CHECK = 0.3
LAST_ENTRY = 0.2  # With less left, a newcomer could not prove itself.


class Selection:
    def __init__(
        self, student: dspy.Module, rows: Sequence[Demo], runner: Runner, proposer: Proposer, allowance: Allowance
    ) -> None:
        self.candidates: list[Candidate] = []  # In order of entry, so the uncompiled program is first.
        self._student, self._rows, self._runner = student, rows, runner
        self._proposer, self._allowance = proposer, allowance
        self._batch = max(SMALLEST_BATCH, min(allowance.rows // BATCHES, len(rows) // 4))
        self._round = 1

    def run(self) -> Candidate:
        """The winner: the leader, if it beats the uncompiled program by more than luck."""
        entrants = self._proposer.first_candidates(self.candidates)
        uncompiled = next(entrants)
        while all(score == 1 for score in uncompiled.scores):
            if len(uncompiled.rows) >= min(len(self._rows), ROWS_FOR_A_TIE):
                return uncompiled  # There is nothing to gain.
            self._advance(uncompiled)
        for candidate in entrants:
            if self._unseen([candidate]) and (len(self.candidates) < 2 or self._allowance.left > 0):
                self._advance(candidate)

        # The first check comes early so that the allowance pays for it. What it leaves goes to more rounds.
        early = self._race_until(FIRST_CHECK)
        tuning_helps = self._beats(early, uncompiled)
        leader = self._race_until(0)
        if tuning_helps:
            finalists = (self._cheapest_equal(leader), leader)
            return self._checked(next((c for c in finalists if c.lead_over(uncompiled) > 0), early))
        return self._checked(leader) if self._beats(leader, uncompiled) else uncompiled

    def best_so_far(self) -> Candidate:
        """The winner of a race that was cut short, from the scores in hand."""
        uncompiled = self.candidates[0]
        ranked = self._ranked(ScoreModel(self.candidates))
        complete = (candidate for candidate in ranked if not self._proposer.missing_demos(candidate))
        model = next(candidate for candidate in ranked if not _shortcuts(candidate))
        complete = (candidate for candidate in complete if not _shortcuts(candidate) or candidate.lead_over(model) > 0)
        return next((candidate for candidate in complete if shows_gain(candidate.all_gaps_to(uncompiled))), uncompiled)

    def _race_until(self, share_left: float) -> Candidate:
        while self._allowance.left > share_left * self._allowance.rows and self._run_round():
            pass
        return self._ranked(ScoreModel(self.candidates))[0]

    def _run_round(self) -> bool:
        model = ScoreModel(self.candidates)
        ranked = self._ranked(model)
        leader, challengers = ranked[0], ranked[1:]
        share_left = self._allowance.left / self._allowance.rows
        if not challengers or (share_left < EARLIEST_FINISH and self._all_agree_with(leader)):
            return False
        if share_left > LAST_ENTRY:
            missed = [self._rows[at] for at, score in enumerate(leader.scores) if score < leader.score]
            challengers += self._unseen(self._proposer.variations(ranked, model, missed))
            model = ScoreModel([leader, *challengers])
        challengers = [c for c in challengers if min(len(c.rows), len(leader.rows)) < len(self._rows)]
        challengers.sort(key=lambda challenger: -model.expected_gain(challenger, leader, HORIZON * self._batch))
        if any(prompt.pooled for prompt in leader.prompts.values()):
            challengers = [c for c in challengers if model.expected_gain(c, leader, HORIZON * self._batch) > LEAST_GAIN]
        self._round += 1
        for challenger in challengers[:CHALLENGERS_A_ROUND]:
            if len(leader.rows) <= len(challenger.rows) and self._can_run(leader):
                self._advance(leader)
            if len(challenger.rows) < len(leader.rows) and self._can_run(challenger):
                self._advance(challenger)
        return bool(challengers)

    def _all_agree_with(self, leader: Candidate) -> bool:
        """Whether the tuned candidates score so alike, row by row, that choosing among them could gain little."""
        gaps = [gap for other in self.candidates[1:] if other is not leader for gap in leader.gaps_to(other)]
        return sum(map(abs, gaps)) + 1 < AGREEMENT * len(gaps)

    def _cheapest_equal(self, leader: Candidate) -> Candidate:
        """Run each shorter prompt beside the leader until it falls behind or holds. Leaving demos out wins no tie."""
        size, missing = self._allowance.size, self._proposer.missing_demos
        cheaper = [c for c in self.candidates[1:] if size(c) < CHEAPER * size(leader) and not missing(c)]
        self._round += 1
        return next((c for c in sorted(cheaper, key=size) if self._holds(c, leader, self._batch)), leader)

    def _holds(self, candidate: Candidate, leader: Candidate, overrun: float) -> bool:
        """Whether it runs all the leader's rows without ever falling behind, within this much over the allowance."""
        while leader.lead_over(candidate) <= 0:
            if len(candidate.rows) < len(leader.rows):
                if self._allowance.left < -overrun:
                    break
                self._advance(candidate)
            elif len(leader.rows) < ROWS_FOR_A_TIE and self._can_run(leader):
                self._advance(leader)
            else:
                return True
        return False

    def _checked(self, winner: Candidate) -> Candidate:
        """A winner keeps a shortcut only if that beats the model which it stands in for."""
        uncompiled = self.candidates[0]
        for name in _shortcuts(winner):
            twin = self._best_without_shortcut(winner, name)
            self._beats(winner, twin, floor=min(self._allowance.left, 0))
            if winner.lead_over(twin) <= 0:
                winner = twin if twin.lead_over(uncompiled) > 0 else uncompiled
            if winner is uncompiled:
                break
        return self._with_demos_restored(winner)

    def _best_without_shortcut(self, winner: Candidate, name: str) -> Candidate:
        """One that has been raced, if any: every new row of it is a model call that the winner does without."""
        twin = self._known(self._proposer.without_shortcut(winner, name))
        rivals = (
            each
            for each in self._ranked(ScoreModel(self.candidates))
            if each.prompts[name].nearest and not each.prompts[name].shortcut and each.options == twin.options
            if each.prompts | {name: twin.prompts[name]} == twin.prompts
        )
        return next(rivals, twin) if twin.prompts[name].nearest else twin

    def _with_demos_restored(self, winner: Candidate) -> Candidate:
        """A winner drops the author's demos, or leaves a predictor with none, only if that beats having them."""
        uncompiled = self.candidates[0]
        for name in [] if winner is uncompiled else self._proposer.missing_demos(winner):
            twin = self._known(self._proposer.with_demos(winner, name, self._ranked(ScoreModel(self.candidates))))
            if self._beats(winner, twin, floor=min(self._allowance.left, 0)):
                continue
            if twin is uncompiled or sum(twin.all_gaps_to(uncompiled)) > 0:
                winner = twin
        return winner

    def _beats(self, one: Candidate, other: Candidate, floor: float = 0) -> bool:
        """Run the two on the same rows until the result is settled, or the rows or the allowance run out."""
        if one is other:
            return False
        self._round += 1
        if not other.rows:
            self._advance(other)
        floor -= self._allowance.overrun
        while not is_settled(one.all_gaps_to(other)) and self._allowance.left > floor:
            behind = min(one, other, key=lambda candidate: len(candidate.rows))
            if len(behind.rows) < len(self._rows):
                self._advance(behind)
            elif not self._run_training_rows(one, other):
                break
        return shows_gain(one.all_gaps_to(other))

    def _run_training_rows(self, *pair: Candidate) -> bool:
        """Once the validation rows are used up, a batch of training rows that neither prompt was made from."""
        unused = self._proposer.unused_rows(pair)
        batch = [row for row in unused if any(row not in c.training_scores for c in pair)][: self._batch]
        for candidate in pair:
            if new := [row for row in batch if row not in candidate.training_scores]:
                scores = [result.score for result in self._run(candidate, new)]
                candidate.training_scores.update(zip(new, scores, strict=True))
        return bool(batch)

    def _ranked(self, model: ScoreModel) -> list[Candidate]:
        return sorted(self.candidates, key=model.estimate, reverse=True)

    def _can_run(self, candidate: Candidate) -> bool:
        return len(candidate.rows) < len(self._rows) and self._allowance.left > 0

    def _known(self, candidate: Candidate) -> Candidate:
        return next((known for known in self.candidates if known.key == candidate.key), candidate)

    def _unseen(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        known = {candidate.key: candidate for candidate in self.candidates}
        return [c for c in candidates if known.setdefault(c.key, c) is c]

    def _advance(self, candidate: Candidate) -> None:
        """Run a candidate's next batch of validation rows."""
        if self.candidates and not candidate.rows:
            candidate.name = f"#{len(self.candidates)} {candidate.name}"
        rows = self._run(candidate, self._rows[len(candidate.rows) : len(candidate.rows) + self._batch])
        if not candidate.rows:
            self.candidates.append(candidate)
        candidate.rows += rows
        candidate.scores += [row.score for row in rows]
        candidate.progress.append((self._round, len(candidate.rows), candidate.score))

    def _run(self, candidate: Candidate, batch: Sequence[Demo]) -> list[Row]:
        """One candidate's rows run together: they share a prefix, and no call is in flight twice."""
        program = candidate.program(self._student)
        rows = self._runner.run(program, [row.example for row in batch], label=candidate.name)
        self._allowance.charge(candidate, rows)
        return rows


def _shortcuts(candidate: Candidate) -> list[str]:
    return [name for name, prompt in candidate.prompts.items() if prompt.shortcut]
