import inspect
import itertools
import re

import dspy
import pytest
from gepa.core.state import GEPAState

from kit.optimize.gepa_policy import RacingGEPA
from kit.testing import scripted_lm

VAL = 60


def rows(numbers):
    return [dspy.Example(question=str(n), answer="yes").with_inputs("question") for n in numbers]


def model(prompt):
    """Instructions name the share of validation rows answered, and how many of the training rows (negative)."""
    share, trained = map(int, re.findall(r"\d+", prompt.instructions) or (50, 0))
    n = int(prompt.inputs["question"])
    return {"answer": "yes" if (-n <= trained if n < 0 else 100 * n < share * VAL) else "no"}


def compiled(optimizer, shares):
    lm, turn = scripted_lm(model), itertools.count()

    def propose(candidate, reflective_dataset, components_to_update):
        number = next(turn)
        return {"self": f"Share {shares[number]}, trained {number + 1}."}

    gepa = optimizer(
        lambda gold, pred, trace=None, pred_name=None, pred_trace=None: float(gold.answer == pred.answer),
        max_metric_calls=10_000,
        instruction_proposer=propose,
        reflection_minibatch_size=len(shares),
        num_threads=1,
        use_merge=False,
        track_stats=True,
        gepa_kwargs={"stop_callbacks": lambda state: len(state.program_candidates) > len(shares)},
    )
    with dspy.context(lm=lm):
        tuned = gepa.compile(
            dspy.Predict("question -> answer"), trainset=rows(range(-len(shares), 0)), valset=rows(range(VAL))
        )
    return tuned, lm


def test_racing_finds_what_full_evaluation_finds_in_fewer_calls():
    shares = [20, 80, 30, 60]
    (full, full_lm), (raced, raced_lm) = compiled(dspy.GEPA, shares), compiled(RacingGEPA, shares)
    assert raced.signature.instructions == full.signature.instructions == "Share 80, trained 2."
    assert len(raced_lm.prompts) < 0.7 * len(full_lm.prompts)
    results = raced.detailed_results
    assert [len(scores) == VAL for scores in results.val_subscores] == [True, False, True, False, False]
    assert results.total_metric_calls == len(raced_lm.prompts)
    assert results.per_val_instance_best_candidates[40] == {2}


@pytest.mark.parametrize("shares", [[50, 49], [52, 54, 53]])
def test_gepa_never_returns_a_candidate_that_ran_only_some_rows(shares):
    results = compiled(RacingGEPA, shares)[0].detailed_results
    assert len(results.val_subscores[results.best_idx]) == VAL


def test_gepa_still_has_update_pareto_front_for_val_id():
    parameters = inspect.signature(GEPAState._update_pareto_front_for_val_id).parameters
    assert list(parameters) == ["self", "val_id", "score", "program_idx", "output", "run_dir", "iteration"]
