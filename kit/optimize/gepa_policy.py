"""Race's rule as GEPA's validation policy: a candidate gets more rows only while they are expected to pay."""

import math
import random
from statistics import fmean
from typing import Any

import dspy

from kit.bridge.program import RunOptions
from kit.evaluation.runner import Runner
from kit.optimize.labels import interleave
from kit.optimize.race.candidates import Candidate, Prompt, with_prompts
from kit.optimize.race.score_model import ScoreModel
from kit.private.gepa import add_score

FIRST_ROWS = 12
GROWTH = 1.5
WORTHWHILE_GAIN = 0.01

Scores = dict[Any, float]


class RacingPolicy:
    """For `gepa_kwargs={"val_evaluation_policy": RacingPolicy(student, metric)}`.

    GEPA asks for a candidate's rows once, before it has any score. So the policy names a few, and then runs the rest
    itself, which is why it needs the program and the metric. Those rows count against GEPA's `max_metric_calls`.
    """

    def __init__(self, student: dspy.Module, metric: Any, *, workers: int | None = None, seed: int = 0) -> None:
        # GEPA runs a plain module's rows itself, tools and all, and these rows must match those.
        self._runner = Runner(metric, workers=workers, options=RunOptions(allow_effects=True))
        self._student, self._seed = student, seed

    def get_seed_eval_batch(self, loader: Any) -> list[Any]:
        self._loader = loader
        return list(loader.all_ids())

    def get_eval_batch(self, loader: Any, state: Any, target_program_idx: int | None = None) -> list[Any]:
        return self._order(state.prog_candidate_val_subscores[_best(state)])[:FIRST_ROWS]

    def get_best_program(self, state: Any) -> int:
        self._race(state)
        return _best(state)

    def get_valset_score(self, program_idx: int, state: Any) -> float:
        self._race(state)
        return fmean(state.prog_candidate_val_subscores[program_idx].values())

    def _race(self, state: Any) -> None:
        for candidate, scores in enumerate(state.prog_candidate_val_subscores):
            best = state.prog_candidate_val_subscores[_best(state)]
            while len(scores) < len(best) and _deserves_rows(scores, best):
                ids = [row_id for row_id in self._order(best) if row_id not in scores]
                self._run(state, candidate, ids[: math.ceil(len(scores) * (GROWTH - 1))])

    def _run(self, state: Any, candidate: int, ids: list[Any]) -> None:
        prompts = {name: Prompt(instructions=text) for name, text in state.program_candidates[candidate].items()}
        program = with_prompts(self._student, prompts)
        rows = self._runner.run(program, self._loader.fetch(ids), label=f"candidate {candidate}")
        for row_id, row in zip(ids, rows, strict=True):
            add_score(state, candidate, row_id, row.score, row.prediction)

    def _order(self, best: Scores) -> list[Any]:
        """Rows in an order whose every opening stretch is as hard for the best candidate as the whole."""
        ids = random.Random(self._seed).sample(sorted(best), len(best))
        return interleave(ids, lambda row_id: round(best[row_id], 1))


class RacingGEPA(dspy.GEPA):
    """`dspy.GEPA` with a `RacingPolicy` for whichever program it compiles."""

    def compile(self, student: dspy.Module, *, trainset: Any, teacher: Any = None, valset: Any = None) -> dspy.Module:
        policy = RacingPolicy(student, self.metric_fn, workers=self.num_threads, seed=self.seed or 0)
        self.gepa_kwargs: dict[str, Any] = {**self.gepa_kwargs, "val_evaluation_policy": policy}
        return super().compile(student, trainset=trainset, teacher=teacher, valset=valset)


def _best(state: Any) -> int:
    """The best of the candidates that ran every row, as the first did. The earliest wins a tie."""
    scores = state.prog_candidate_val_subscores
    finished = [candidate for candidate, own in enumerate(scores) if len(own) == len(scores[0])]
    return max(finished, key=lambda candidate: _mean(scores[candidate]))


def _deserves_rows(scores: Scores, best: Scores) -> bool:
    # GEPA returns the highest mean, however few rows it is over, so no candidate may be left with the highest.
    if _mean(scores) > _mean(best):
        return True
    order = [*scores, *(row_id for row_id in best if row_id not in scores)]
    leader = Candidate("best", {"": Prompt()}, [best[row_id] for row_id in order])
    challenger = Candidate("new", {"": Prompt(instructions="new")}, list(scores.values()))
    return ScoreModel([leader, challenger]).expected_gain(challenger, leader, len(best) - len(scores)) > WORTHWHILE_GAIN


def _mean(scores: Scores) -> float:
    return sum(scores.values()) / len(scores)  # Summed as GEPA sums, so that the two agree on every tie.
