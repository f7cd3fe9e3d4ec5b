from collections import Counter
from typing import Literal

import dspy
from hypothesis import given
from hypothesis import strategies as st

from kit.evaluation.rows import Row
from kit.optimize.labels import interleave, label_fields
from kit.optimize.race.coverage import Coverage, shortlist
from kit.optimize.race.label_balance import label_shares

label_counts = st.lists(st.integers(2, 12), min_size=1, max_size=12)


def coverage_of(pairs):
    return Coverage([dspy.Example(text=text, label=label).with_inputs("text") for text, label in pairs], [])


def with_counts(counts):
    return coverage_of((f"row {label} {n}", label) for label, count in enumerate(counts) for n in range(count))


@given(label_counts, st.integers(0, 30))
def test_no_label_comes_twice_before_every_label_has_come_once(counts, wanted):
    coverage = with_counts(counts)
    for chosen in (coverage.choose(coverage.rows, wanted), shortlist(coverage.rows, wanted)):
        assert len(set(chosen)) == min(wanted, sum(counts))
        assert len({demo.example.label for demo in chosen}) == min(wanted, len(counts))


@given(label_counts, st.data())
def test_every_opening_stretch_holds_each_label_in_about_its_share(counts, data):
    rows = with_counts(counts).rows
    ordered = interleave(rows, lambda row: row.tags)
    assert Counter(ordered) == Counter(rows)
    length = data.draw(st.integers(1, len(rows)))
    seen = Counter(row.example.label for row in ordered[:length])
    slack = 1 + len(counts) * max(counts) / len(rows)
    assert all(abs(seen[label] - count * length / len(rows)) <= slack for label, count in enumerate(counts))


def test_typical_rows_come_before_mislabelled_ones():
    pairs = [("play some jazz", "weather"), ("rain today", "weather"), ("rain tomorrow", "weather")]
    coverage = coverage_of([*pairs, ("play some jazz now", "music"), ("play some rock", "music")])
    assert sorted(demo.example.text[:4] for demo in coverage.choose(coverage.rows, 2)) == ["play", "rain"]


def test_a_label_is_a_closed_type_or_a_short_value_that_repeats():
    class Pick(dspy.Signature):
        closed: Literal["0", "1", "2", "3"] = dspy.OutputField()

    rows = [{"closed": str(n), "free": f"answer {n}", "repeats": n % 2, "essay": "x" * 500} for n in range(4)]
    assert label_fields(rows, [Pick]) == ["closed", "repeats"]


def test_a_label_that_the_model_gives_too_seldom_gets_more_demos():
    coverage = with_counts([12, 12, 12])

    def run(wanted, given):
        example = dspy.Example(text="", label=wanted).with_inputs("text")
        return Row(0, example, prediction=dspy.Prediction(label=given), score=float(wanted == given))

    shares = label_shares([run(0, 0), run(1, 1), run(2, 1)] * 4, coverage.fields)
    counts = Counter(demo.example.label for demo in coverage.choose(coverage.rows, 12, shares=shares))
    assert counts[2] > counts[0] > counts[1] >= 1
