import dspy

from kit.optimize.race.candidates import Candidate, Prompt
from kit.optimize.race.coverage import Demo
from kit.optimize.race.score_model import ScoreModel

DEMOS = [Demo(dspy.Example(question=str(n)), n, (), ()) for n in range(6)]


def candidate(demos, scores):
    return Candidate("", {"step": Prompt(tuple(DEMOS[n] for n in demos))}, scores)


def test_a_perfect_score_on_a_few_easy_rows_does_not_beat_a_long_record():
    proven = candidate([0, 1], [1] * 6 + [1, 1, 1, 0] * 10)
    weak = candidate([2, 3], [1] * 6 + [1, 0, 0, 0] * 10)
    lucky = candidate([4, 5], [1] * 6)
    model = ScoreModel([proven, weak, lucky])
    assert model.estimate(proven) > model.estimate(lucky) > model.estimate(weak)
    assert model.expected_gain(lucky, proven, 20) > model.expected_gain(weak, proven, 20)


def test_a_harmful_demo_is_found_across_candidates_and_counts_against_unrun_ones():
    good, bad = [1, 1, 1, 0] * 5, [1, 0, 0, 0] * 5
    run = [candidate([0, 1], bad), candidate([0, 2], bad), candidate([1, 3], good), candidate([2, 3], good)]
    with_it, without_it = candidate([0, 4], []), candidate([3, 4], [])
    model = ScoreModel([*run, with_it, without_it])
    worth = model.demo_effects("step")
    assert min(worth, key=worth.get) is DEMOS[0]
    assert model.estimate(with_it) < model.estimate(without_it)
