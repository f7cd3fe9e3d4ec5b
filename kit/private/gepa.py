"""GEPA's private names. GEPA has no public way to add scores to a candidate that it has already accepted."""

from typing import Any


def add_score(state: Any, candidate: int, row_id: Any, score: float, output: Any) -> None:
    state.prog_candidate_val_subscores[candidate][row_id] = score
    state._update_pareto_front_for_val_id(row_id, score, candidate, output, None, state.i + 1)
    state.increment_evals(1)
