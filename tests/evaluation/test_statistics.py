from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from benchmarks.intervals import DIFFERENCES, SCORES, of_differences, of_scores, simulate
from kit.errors import KitError
from kit.evaluation.statistics import mean_interval, paired_interval, pass_all_k, pass_at_k

scores = st.floats(0, 1)


@pytest.mark.parametrize(
    ("passes", "rows", "published"),  # The mid-p intervals of Newcombe (1998), Statistics in Medicine 17, 857.
    [(81, 263, (0.2544, 0.3658)), (15, 148, (0.0601, 0.1581)), (0, 20, (0, 0.1391)), (1, 29, (0.0017, 0.1585))],
)
def test_passes_and_fails_give_the_published_interval(passes, rows, published):
    assert mean_interval([1] * passes + [0] * (rows - passes)) == pytest.approx(published, abs=5e-5)


def test_the_interval_stays_open_at_the_ends():
    assert mean_interval([1] * 20) == pytest.approx((0.8609, 1), abs=5e-5)
    assert mean_interval([]) == (0, 1)


@pytest.mark.parametrize("rows", [5, 10, 30, 100])
def test_exact_coverage_is_near_95_percent_at_every_true_score(rows):
    intervals = [mean_interval([1] * k + [0] * (rows - k)) for k in range(rows + 1)]
    coverage = [
        binom.pmf([k for k, (low, high) in enumerate(intervals) if low <= p / 200 <= high], rows, p / 200).sum()
        for p in range(1, 200)
    ]
    assert min(coverage) > 0.92
    assert 0.945 < sum(coverage) / len(coverage) < 0.985


@pytest.mark.parametrize("name", SCORES)
def test_simulated_scores_are_covered(name):
    assert simulate(of_scores, *SCORES[name], rows=30, draws=400)[0] > 0.91


@pytest.mark.parametrize("name", DIFFERENCES)
def test_simulated_differences_are_covered_and_false_gains_are_rare(name):
    truth, draw = DIFFERENCES[name]
    covered, better = simulate(of_differences, truth, draw, rows=40, draws=400)
    assert covered > 0.91
    assert better <= 0.05 if truth == 0 else better > 0.2


def test_a_few_gained_rows_are_not_yet_a_gain():
    assert paired_interval([0] * 30, [1] * 4 + [0] * 26)[0] < 0
    assert paired_interval([0] * 30, [1] * 6 + [0] * 24)[0] > 0


@given(st.lists(st.tuples(scores, scores), min_size=1))
def test_intervals_hold_their_estimate_and_mirror(pairs):
    before, after = zip(*pairs, strict=True)
    low, high = paired_interval(before, after)
    assert -1 <= low <= (sum(after) - sum(before)) / len(pairs) + 1e-9 <= high + 2e-9
    assert paired_interval(after, before) == pytest.approx((-high, -low), abs=1e-4)


@pytest.mark.parametrize("passes", range(6))
def test_pass_estimators_match_counting_the_subsets(passes):
    subsets = list(combinations([True] * passes + [False] * (5 - passes), 3))
    assert pass_at_k(passes, 5, 3) == pytest.approx(sum(map(any, subsets)) / len(subsets))
    assert pass_all_k(passes, 5, 3) == pytest.approx(sum(map(all, subsets)) / len(subsets))


def test_bad_arguments_are_named():
    with pytest.raises(KitError, match="between 0 and 1"):
        mean_interval([float("nan")])
    with pytest.raises(KitError, match="same rows"):
        paired_interval([1], [1, 0])
    with pytest.raises(KitError, match="k must be"):
        pass_at_k(1, 2, 3)
