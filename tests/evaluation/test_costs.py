"""The verdict "as good", the saving, and their error rates in seeded simulations."""

import random

import dspy
import pytest

import kit
from kit.evaluation.comparison import Comparison
from kit.evaluation.report import Report
from kit.evaluation.rows import Row
from kit.evaluation.statistics import paired_interval, ratio_interval
from kit.models.usage import Call, Usage


def parity(lost, gained, rows, tolerance=0.02):
    gaps = [-1] * lost + [1] * gained + [0] * (rows - lost - gained)
    interval = paired_interval([gap < 0 for gap in gaps], [gap > 0 for gap in gaps])
    return Comparison(sum(gaps) / rows, interval, rows, [], gaps=gaps).parity(tolerance)


def report(costs, seconds=1.0):
    rows = [
        Row(n, dspy.Example(q=n).with_inputs("q"), usage=Usage.of([Call("m", dollars=cost, model_seconds=seconds)]))
        for n, cost in enumerate(costs)
    ]
    return Report(rows, len(rows), Usage())


@pytest.mark.parametrize("rows", [10, 40, 150, 400])
@pytest.mark.parametrize(("loses", "gains"), [(0.05, 0), (0.1, 0.05), (0.3, 0.25)])
def test_a_program_five_points_worse_is_seldom_called_as_good(loses, gains, rows):
    rng = random.Random(0)
    draws = [rng.choices((-1, 1, 0), (loses, gains, 1 - loses - gains), k=rows) for _ in range(400)]
    counts = [(draw.count(-1), draw.count(1)) for draw in draws]
    passing = {count for count in set(counts) if count[1] >= count[0] - 0.02 * rows and _as_good(*count, rows)}
    assert sum(count in passing for count in counts) <= 0.05 * len(draws)


def _as_good(lost, gained, rows):
    return parity(lost, gained, rows).verdict == "as good"


def test_the_three_verdicts():
    assert [parity(*case).verdict for case in [(0, 0, 200), (0, 12, 36), (0, 0, 36), (12, 1, 100)]] == [
        "as good",
        "as good",
        "unclear",
        "worse",
    ]


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (1, 1), (3, 4)])
def test_the_rows_that_it_says_it_needs_are_enough_and_half_are_not(lost, gained):
    times = -(-parity(lost, gained, 40).rows_needed // 40)
    assert _as_good(lost * times, gained * times, 40 * times)
    assert not _as_good(lost * (times // 2), gained * (times // 2), 40 * (times // 2))


def test_no_number_of_rows_is_promised_for_a_loss_beyond_the_tolerance():
    assert parity(3, 1, 40) == ("unclear", 0.02, None) and "would not" in str(parity(3, 1, 40))


def test_the_interval_of_a_saving_covers_the_truth():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        before = [rng.lognormvariate(0, 0.5) for _ in range(40)]
        low, high = ratio_interval(before, [cost * rng.uniform(0.1, 0.5) for cost in before])
        covered += low <= 0.3 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_a_saving_is_in_dollars_or_for_free_models_in_seconds_and_is_never_guessed():
    assert kit.compare(report([4, 8]), report([1, 2])).saving[:4] == ("dollars", 6, 1.5, 0.75)
    assert kit.compare(report([0, 0], 2), report([0, 0], 3)).saving[:4] == ("seconds", 2, 3, -0.5)
    assert kit.compare(report([4]), report([0])).saving == ("dollars", 4, 0, 1, None)
    assert kit.compare(report([4, None]), report([1, 2])).saving is None
    assert kit.compare(report([0, 0], None), report([0, 0])).saving is None
