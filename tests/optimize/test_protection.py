"""Scripted models whose demos or instructions lift the common label at the rare one's expense."""

import dspy
import pytest

import kit
from kit.cli.compile_saving import decide
from kit.evaluation.groups import Group
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.protection import GroupGuard, Grouping, Scored
from kit.testing import scripted_lm
from tests.shapes import chain, exact

SPLITS = {"train": range(24), "val": range(102, 126), "test": range(204, 228)}


def splits():
    def row(n):
        return dspy.Example(
            question=f"{'fire' if n % 6 == 0 else 'bill'} {n}", answer="urgent" if n % 6 == 0 else "later"
        )

    return {name: [row(n).with_inputs("question") for n in numbers] for name, numbers in SPLITS.items()}


def trades(prompt):
    return {"answer": "later" if prompt.demos else "urgent"}


def compiled(model, graph=None, **options):
    graph = graph or dspy.Predict("question -> answer")
    return kit.compile(graph, exact, **splits(), lm=scripted_lm(model), workers=1, **options)


def routed():
    route, respond = dspy.Predict("question -> topic"), dspy.Predict("topic -> answer")

    def first(state):
        return {"topic": route(question=state["question"]).topic}

    def second(state):
        return {"answer": "urgent" if state["topic"] == "fire" else respond(topic=state["topic"]).answer}

    return chain(first, second)


def router_that_demos_harm(prompt):
    if "topic" in prompt.output_fields:
        return {"topic": "bill" if prompt.demos else prompt.inputs["question"][:4]}
    return {"answer": "later" if prompt.demos else "?"}


class GivesDemos:
    def compile(self, student, *, trainset):
        for predictor in student.predictors():
            predictor.demos = [dspy.Example(question="bill", topic="bill", answer="later")]
        return student


def test_a_trade_that_cannot_be_avoided_is_named_on_validation_and_test_rows():
    result = compiled(trades)
    assert result.comparison.verdict == "better" and list(result.comparison.worse_groups) == [("answer", "urgent")]
    assert "worse on answer=urgent (from 100% to 0% on 4 validation rows)" in " ".join(result.notes)
    assert "answer=urgent  from 100.0% to 0.0% on 4 rows" in str(result)


@pytest.mark.parametrize("optimizer", ["race", "labeled"])
def test_a_protected_group_is_never_traded(optimizer):
    result = compiled(trades, protect="urgent", optimizer=optimizer)
    assert not result.changed and "answer=urgent" in " ".join(result.notes)


def test_the_step_that_harms_a_protected_group_is_put_back_and_the_other_keeps_its_gain():
    result = compiled(router_that_demos_harm, routed(), protect="answer=urgent", optimizer=GivesDemos())
    assert [line.changed for line in result.predictors] == [False, True]
    assert result.after.score == result.selection_score == 1 and "answer=later" not in str(result)


@pytest.mark.parametrize(("runner_up_misses", "is_taken"), [(3, True), (12, False)])
def test_by_default_the_winner_gives_way_only_to_a_program_that_is_about_as_good(runner_up_misses, is_taken):
    val = splits()["val"]
    urgent, later = ([row for row in val if row.answer == label] for label in ("urgent", "later"))

    def missing(rows):
        return Scored.of(None, [Row(0, row, score=float(row not in rows)) for row in val])

    winner, runner_up = missing(urgent[:2]), missing(later[:runner_up_misses])
    guard = GroupGuard(missing(later), val, Grouping(["answer"]), runner=None)
    assert guard.choose(winner, [missing(urgent[:3]), runner_up, runner_up, runner_up]) is (
        runner_up if is_taken else winner
    )


@pytest.mark.parametrize(("protected", "asked"), [((), 4), ([Group("answer", "later")], 4 + 16)])
def test_the_check_runs_only_rows_that_could_show_a_loss(protected, asked):
    val = splits()["val"]
    seen = [row for row in val if row.answer == "later"][:4]
    programs = [kit.GraphProgram(dspy.Predict("question -> answer")) for _ in range(2)]
    uncompiled = Scored.of(programs[0], [Row(0, row, score=0) for row in seen])
    winner = Scored.of(programs[1], [Row(0, row, score=float(row is seen[0])) for row in seen])
    guard = GroupGuard(uncompiled, val, Grouping(["answer"], protected), Runner(exact))
    with dspy.context(lm=(lm := scripted_lm({"answer": "?"}))):
        assert guard.choose(winner, []) is winner
    assert len(lm.prompts) == asked and len(winner.scores) == 4


def test_a_program_that_tests_worse_on_a_protected_group_is_not_saved():
    def model(prompt):
        kind, number = prompt.inputs["question"].split()
        return {"answer": "later" if prompt.demos and (kind == "bill" or int(number) > 200) else "urgent"}

    result = compiled(model, protect="urgent", optimizer="labeled")
    assert result.comparison.verdict == "better" and "answer=urgent" in decide(result, None).reason


def test_a_budget_that_cannot_pay_for_the_check_leaves_a_protected_program_unchanged():
    result = compiled(trades, protect="urgent", optimizer="labeled", budget=kit.Budget(calls=58))
    assert not result.changed and result.stopped and result.complete


def test_a_group_with_no_validation_row_is_refused_before_any_call():
    lm, rows = scripted_lm(trades), splits()
    rows["val"] = [row for row in rows["val"] if row.answer == "later"]
    with pytest.raises(kit.KitError, match="No validation row is in the group answer=urgent"):
        kit.compile(dspy.Predict("question -> answer"), exact, **rows, lm=lm, protect="urgent")
    assert not lm.prompts
