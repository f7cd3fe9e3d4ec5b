import json

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit.evaluation.groups import group_columns, members, protected_groups
from kit.evaluation.report import Report, read_report
from kit.evaluation.rows import Row
from kit.models.usage import Usage
from kit.testing import scripted_lm

KINDS = ["urgent"] * 4 + ["billing"] * 16


def examples(**columns):
    cells = zip(*columns.values(), strict=True)
    return [dspy.Example(text=f"t{n}", **dict(zip(columns, row))).with_inputs("text") for n, row in enumerate(cells)]  # noqa: B905


def report(scores, rows=None):
    rows = rows or examples(kind=KINDS)
    return Report([Row(n, rows[n], score=score) for n, score in enumerate(scores)], len(scores), Usage())


def test_a_rise_in_the_average_does_not_hide_the_label_that_fell():
    before, after = report([1, 1, 1, 0] + [0] * 16), report([1, 0, 0, 0] + [1] * 16)
    comparison = kit.compare(before, after)
    assert comparison.verdict == "better" and list(comparison.worse_groups) == [("kind", "urgent")]
    assert "worse on  kind=urgent  from 75.0% to 25.0% on 4 rows (could be luck)" in str(comparison)
    assert json.loads(json.dumps(comparison.to_dict()))["worse_groups"] == ["kind=urgent"]
    assert after.groups["kind", "urgent"].score == 0.25 and "by kind" in str(after)


def test_only_closed_sets_that_every_row_has_are_grouped_by_default():
    rows = examples(
        answer=[f"free text {n}" for n in range(20)],
        kind=KINDS,
        kind_number=[len(kind) for kind in KINDS],
        args=[{"city": "Oslo"}, '{"city": "Riga"}'] * 10,
        constant=["x"] * 20,
        partial=["", "a"] * 5 + ["b"] * 10,
    )
    assert group_columns(rows) == ["kind"]


def test_lists_and_tool_calls_put_a_row_in_each_of_their_groups():
    cells = [
        [{"name": "play", "args": {"song": "a"}}],
        '[{"name": "play"}, {"name": "rate"}]',
        ["rate"],
        None,
        " rate ",
    ]
    found = members(examples(calls=cells), ["calls"])
    assert {group.value: rows for group, rows in found.items()} == {"play": [0, 1], "rate": [1, 2, 4], "(none)": [3]}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1)), min_size=1, max_size=20))
def test_the_groups_average_to_the_score(pairs):
    made = report([score for _, score in pairs], examples(kind=[kind for kind, _ in pairs]))
    made.group_by = ["kind"]
    assert sum(group.score * group.rows for group in made.groups.values()) / len(pairs) == pytest.approx(made.score)


def test_a_named_column_is_checked_before_any_call_and_is_saved_with_the_report():
    lm, rows = scripted_lm({"kind": "billing"}), examples(kind=KINDS, language=["de", "en"] * 10)
    subject, metric = dspy.Predict("text -> kind"), kit.graders.exact_match("kind")
    with pytest.raises(kit.KitError, match=r"no column 'lang'.*text, kind, language"):
        kit.evaluate(subject, metric, rows, lm=lm, group_by="lang")
    assert not lm.prompts
    kit.evaluate(subject, metric, rows, lm=lm, group_by="language").save("report.json")
    both = [("language", "de"), ("language", "en")]
    assert list(read_report("report.json").groups) == list(kit.compare("report.json", "report.json").groups) == both


def test_many_groups_are_cut_to_the_lowest_and_a_key_in_a_cell_is_masked():
    kinds = [f"k{n % 30}" for n in range(58)] + ["sk-proj-" + "a1B2c3D4" * 6] * 2
    text = str(report([1] * 58 + [0] * 2, examples(kind=kinds)))
    assert "and 21 more" in text and "a1B2c3D4" not in text


def test_a_group_to_protect_is_named_by_value_or_with_its_column():
    rows = examples(kind=KINDS, language=["de", "en"] * 10)
    assert protected_groups(rows, ["kind"], ["URGENT", "language = de"]) == [("kind", "urgent"), ("language", "de")]
    with pytest.raises(kit.KitError, match="kind=billing, kind=urgent"):
        protected_groups(rows, ["kind"], "urgnet")
    with pytest.raises(kit.KitError, match="list of names"):
        protected_groups(rows, ["kind"], {"kind": "urgent"})
