import sqlite3
from contextlib import closing
from enum import Enum

import dspy
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel

from kit import graders
from kit.evaluation.graders.base import unknown_field
from kit.evaluation.metric import MetricError, grade
from kit.evaluation.scripts import load_metric

Colour = Enum("Colour", {"RED": "red"})


def score(grader, label, answer):
    return grade(grader, dspy.Example(answer=label), dspy.Prediction(answer=answer))


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        ("The Beatles", ' "beatles". '),
        ("U.S.", "US"),
        ("Jean-Paul, Paris", "jean paul paris"),
        ("New\N{NO-BREAK SPACE}York", "new york"),
        ("card_arrival", "Card arrival"),
        ("007", 7),
        ("1,000", 1000.0),
        (0.3, 0.1 + 0.2),
        (7, "7."),
        ("TRUE", True),
        ("0", False),
        (False, "No."),
        ("red", Colour.RED),
        (["NYC", "New York"], "new york"),
        ('["a", "7"]', ["A", 7]),
        ('{"n": "1"}', {"n": 1}),
        ("Paris", [HumanMessage("Where?"), AIMessage("Paris")]),
        ("", ""),
    ],
)
def test_exact_match_accepts(label, answer):
    assert score(graders.exact_match(), label, answer).score == 1


@pytest.mark.parametrize(
    ("label", "answer"),
    [
        ("007", "7"),
        ("3.5", "35"),
        (".5", "5"),
        ("-5", "5"),
        ("1/2", "1-2"),
        ("C++", "C"),
        ("A-", "A"),
        ("A", ""),
        ("A", "the"),
        ("Vitamin A", "Vitamin"),
        ("?", "!"),
        ("maybe", False),
        ("7 or 8", 8),
        ("10000000000000001", 10**16),
        (["a", "b"], ["a"]),
        ("None", None),
        ("Paris", "It is Paris"),
    ],
)
def test_exact_match_rejects(label, answer):
    assert score(graders.exact_match(), label, answer).score == 0


def test_f1_scores_the_best_alternative_and_says_what_differs():
    result = score(graders.f1(), ["plum", "big red apple"], "the red apple pie")
    assert result.score == pytest.approx(2 / 3)
    assert "Missing words: big. Extra words: pie." in result.feedback


@pytest.mark.parametrize(
    ("label", "answer", "options", "expected"),
    [
        ("2 + 3 = 5\n#### 1,250", "First 3, so $1250.00.", {}, 1),
        ("-4", "It is -$4", {}, 1),
        ("4", "10-4", {}, 0),
        ("6", "10-4=6", {}, 1),
        ("4", "-4", {}, 0),
        (0.5, "1/2", {}, 1),
        ("1e3", 1000, {}, 1),
        ("1", "1.1", {"tolerance": 0.1}, 1),
        ("100", "103", {"relative": 0.02}, 0),
        ("1", "no idea", {}, 0),
        ("1", float("nan"), {}, 0),
        ("1", "9" * 5000, {}, 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_numeric(label, answer, options, expected):
    assert score(graders.numeric(**options), label, answer).score == expected


@pytest.mark.parametrize("label", ["1,5", "1.234,5", "many"])
def test_an_unclear_number_in_a_label_is_refused(label):
    with pytest.raises(MetricError, match=r"row 1: .* no clear number"):
        graders.check_labels(graders.numeric(), [dspy.Example(answer=label)])


@pytest.mark.parametrize("make", [graders.exact_match, graders.f1, graders.numeric])
def test_an_unset_field_scores_zero_but_a_missing_label_is_an_error(make):
    result = grade(make(), dspy.Example(answer="1"), dspy.Prediction(reply="1"))
    assert (result.score, result.feedback) == (0, "The run did not set 'answer'. It set: reply.")
    with pytest.raises(MetricError, match="row 2: The example has no 'answer', only: gold"):
        graders.check_labels({"a": graders.all_of(b=make())}, [dspy.Example(answer="1"), dspy.Example(gold="1")])
    assert make("reply", expected="Gold")(dspy.Example(gold="1"), dspy.Prediction(reply="1")) == 1


def test_outside_state_believes_the_database_and_not_the_reply():
    with closing(sqlite3.connect(":memory:")) as shop:
        shop.executescript("create table orders(id, refund); insert into orders values (1, 20), (2, 0)")

        def refund(example, prediction):
            return shop.execute("select refund from orders where id = ?", [example.order]).fetchone()[0]

        grader, claim = graders.outside_state(refund), dspy.Prediction(answer="Refunded 20")
        assert [grader(dspy.Example(order=order, expected="20"), claim) for order in (1, 2)] == [1, 0]


def test_combined_graders_report_parts_and_hand_on_the_trace():
    metrics = {"right": graders.exact_match(), "traced": lambda example, prediction, trace=None: trace is not None}
    row = dspy.Example(answer="a")
    assert graders.mean_of(**metrics)(row, row) == 0.5
    assert grade(graders.all_of(**metrics), row, row).parts == {"right": 1, "traced": 0}
    assert not graders.all_of(**metrics)(row, row)
    assert graders.all_of(**metrics)(row, row, trace=[])


class Ticket(BaseModel):
    category: str
    tags: list[str]


@pytest.mark.parametrize("form", [lambda ticket: ticket, Ticket.model_dump, Ticket.model_dump_json])
def test_a_dotted_path_reads_into_the_state_and_the_labels(form):
    made = dspy.Prediction(reply=form(Ticket(category="billing", tags=["a", "b"])))
    for labels in ({"category": "Billing"}, {"reply.category": "billing"}, {"reply": {"category": "billing"}}):
        assert load_metric("exact:reply.category")(dspy.Example(labels), made) == 1
    assert load_metric("f1:reply.tags.-1=gold")(dspy.Example(gold="b c"), made) == pytest.approx(2 / 3)
    for field in ("reply.kind", "reply.copy", "reply.tags.2"):
        assert grade(graders.exact_match(field, "gold"), dspy.Example(gold="x"), made).score == 0
    feedback = grade(graders.exact_match("reply.kind"), dspy.Example(kind="x"), made).feedback
    assert feedback == "The run did not set 'reply.kind'. It set: reply.category, reply.tags."


def test_a_path_is_known_by_its_first_key():
    metric = graders.exact_match("reply.category")
    assert (unknown_field(metric, ["reply"]), unknown_field(metric, ["rep"])) == (None, "reply.category")
