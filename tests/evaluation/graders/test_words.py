import dataclasses
import datetime
import enum
import random
import uuid
from pathlib import Path

import dspy
import numpy
import pytest
from dspy.evaluate.metrics import f1_score
from langchain_core.messages import AIMessage

from kit import graders
from kit.evaluation.metric import grade

Mood = enum.Enum("Mood", "VERY_HAPPY SAD")
Swapped = enum.Enum("Swapped", {"A": "b", "B": "a"})
Point = dataclasses.make_dataclass("Point", ["x", "y"])
NOON = datetime.datetime(2025, 1, 31, 12, 0)


def score(grader, label, answer):
    return grade(grader(), dspy.Example(answer=label), dspy.Prediction(answer=answer)).score


def pairs(table):
    return [tuple(pair.strip().split(" ~ ")) for pair in table.replace("\n", ";").split(";") if pair.strip()]


DIFFERENT = """
a != 1 ~ a = 1; x*y ~ x/y; x*y ~ x y; x-y ~ x y; x - 1 ~ x 1; 0.5% ~ 0.5; 5 ~ \u20135; 5 ~ - 5; -x ~ x
!done ~ done; A positive ~ positive; A minor ~ minor; a or b ~ or b; AB- ~ AB; AB+ ~ AB-; C# ~ C; F♯ ~ F
5! ~ 5; 5' ~ 5"; $5 ~ €5; (a+b)*c ~ a+b*c; [0, 1) ~ (0, 1]; (0, 1) ~ [0, 1]; 10² ~ 102; 1½ ~ 11/2
10:30 ~ 10.30; 1:2 ~ 1 2; a & b ~ a | b; a && b ~ a & b; ada.king@x.org ~ adaking@x.org
ada.king@x.org ~ ada_king@x.org; ls -l ~ ls l; rm --force ~ rm force; /tmp ~ tmp; *.py ~ py; #1 ~ 1
@ada ~ ada; f'(x) ~ f(x); x <= 1 ~ x < 1; भारत ~ भरत; कि ~ की; año ~ ano; 👍 ~ 👎; 1,5 ~ 15; 5‰ ~ 5%
.NET ~ NET; _x ~ x; a[0] ~ a 0; a ?? b ~ a b; x = 'a' ~ x = a; a negative ~ negative
n! ~ n; (n-1)! ~ (n-1); os.path ~ os path; example.org ~ example org
"""
ALIKE = """
1 000 ~ 1000; Paris ~ _Paris_; St.Louis ~ St. Louis; B ~ B!; example.org ~ Example.org.
a != 1 ~ a!=1; x - 1 ~ x-1; x*y ~ `x * y`; -5 ~ \u22125; 0.5% ~ 0.5 %; A positive ~ a positive.
dog ~ a dog; owl ~ An owl; big dog ~ A big dog; Paris ~ **Paris**; Paris ~ Paris!; B ~ (B); 5 ~ "5"
Paris, France ~ Paris (France); 1,000 ~ 1000; COVID-19 ~ covid 19; 1990-1995 ~ 1990\u20131995
Ph.D. ~ PhD; don't ~ don\u2019t; St. Louis ~ St Louis; x² ~ x^2; café ~ cafe\u0301; 北京 ~ 北京。; 北京 ~ 「北京」
北京大学 ~ 北京 大学; भारत ~ भारत।; Straße ~ STRASSE; Paris - France ~ Paris, France; (1,2) ~ (1, 2)
"""


@pytest.mark.parametrize(("one", "other"), pairs(DIFFERENT))
def test_exact_match_keeps_what_carries_meaning(one, other):
    assert (score(graders.exact_match, one, other), score(graders.exact_match, other, one)) == (0, 0)


@pytest.mark.parametrize(("one", "other"), pairs(ALIKE))
def test_exact_match_drops_what_does_not(one, other):
    assert (score(graders.exact_match, one, other), score(graders.exact_match, other, one)) == (1, 1)


@pytest.mark.parametrize("grader", [graders.exact_match, graders.f1])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (None, "", "x"),
        (None, None, 0),
        (None, float("nan"), False),
        ("", None, "None"),
        (Mood.VERY_HAPPY, "very happy", "SAD"),
        (Mood.SAD, "Mood.SAD", "1"),
        (Swapped.A, "b", "a"),
        (NOON, "2025-01-31T12:00:00", "2025-01-31T12:01:00"),
        (NOON.replace(tzinfo=datetime.UTC), "2025-01-31T13:00+01:00", "2025-01-31T12:00+01:00"),
        (NOON.replace(hour=0), "2025-01-31", "2025-01-30"),
        (NOON.date(), "2025-01-31 00:00:00", "2025-01-30"),
        (datetime.date(1970, 1, 1), "1 Jan 1970", "0"),
        (NOON.time(), "12:00", "12:01"),
        (datetime.timedelta(minutes=90), "PT1H30M", "PT1H"),
        (uuid.UUID(int=255), "000000000000000000000000000000FF", "0" * 32),
        (Path("a/b"), "a/b/", "a/c"),
        (["a", "b"], "['a', 'b']", "['b', 'c']"),
        (["red", "blue"], "red, blue", "red"),
        ([], "", "a"),
        ((1, 2), "(1, 2)", "(1, 3)"),
        ({"red", "blue"}, '["blue", "red"]', '["red", "red"]'),
        ({"ok": True, "why": None}, "{'ok': True, 'why': None}", "{'ok': False, 'why': None}"),
        (Point(1, NOON), '{"x": 1, "y": "2025-01-31T12:00"}', '{"x": 2, "y": "2025-01-31T12:00"}'),
        (numpy.array([1, 2]), "[1, 2]", "[1, 3]"),
        (numpy.bool_(False), "no", "yes"),
        (3.5, "3.50", "35"),
        (b"yes", "yes", "no"),
        ({"role": "assistant", "content": "Paris"}, "Paris", "assistant"),
        ([{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Paris"}], "Paris", "Where?"),
        ([("user", "Where?"), ("assistant", "Paris")], "Paris", "Where?"),
        (AIMessage([{"type": "text", "text": "Paris"}]), {"role": "assistant", "content": "Paris"}, "text"),
    ],
)
def test_a_typed_answer_equals_its_written_form(grader, answer, right, wrong):
    assert score(grader, right, answer) == 1
    assert score(grader, wrong, answer) < 1


@pytest.mark.parametrize(
    ("label", "answer", "expected"),
    [
        ("in a car", "on a boat", 0),
        ("1,000 people", "1000 people", 1),
        ("well-known", "well known", 0),
        ("A", "A", 1),
        ("A", "the", 0),
        ("北京大学", "北京大学的", 8 / 9),
        ("東京タワー", "東京。", 4 / 7),
        ("भारत", "भाषा", 0),
        ("भारत देश", "भारत।", 2 / 3),
        ("กรุงเทพ", "ที่กรุงเทพ", 12 / 13),
        ("Москва", "«москва»", 1),
        ("thé vert", "the\u0301", 2 / 3),
    ],
)
def test_f1(label, answer, expected):
    assert score(graders.f1, label, answer) == pytest.approx(expected)


def test_on_english_f1_is_the_squad_scorer_that_dspy_ships():
    draw = random.Random(0)
    pieces = ["a", "An", "the", "THE", "cat", "Cat's", "well-known", "1,000", "1000", "3.5", "U.S.", "(us)", "$5", "5%"]
    pieces += ["1990\u201395", "\u201ccat\u201d", "-", "theory", "a_b", "&", "the-end"]
    for _ in range(500):
        label, answer = (" ".join(["word", *draw.choices(pieces, k=draw.randrange(6))]) for _ in range(2))
        assert score(graders.f1, label, answer) == pytest.approx(f1_score(answer, label)), (label, answer)
