import random
import time
from decimal import Decimal
from fractions import Fraction

import dspy
import numpy
import pytest

from kit import graders
from kit.evaluation.metric import MetricError, grade


def score(label, answer, **options):
    return grade(graders.numeric(**options), dspy.Example(answer=label), dspy.Prediction(answer=answer)).score


def pairs(table):
    return [
        tuple(side.strip() for side in pair.split("|")) for pair in table.replace("\n", ";").split(";") if pair.strip()
    ]


EQUAL = """
25 | 25 m²; 25 m² | It covers 25 square metres.; 25 | 25 m^2; 25 | 25 m2; 5 | 5 tonnes of CO2
5 | 5 kg of CO₂; 1000 | 1 000; 1000 | 1\u202f000; 1234567 | 1'234'567; 1234567 | 12,34,567
1234.5 | 1.234,5; 1234.5 | 1 234,50 €; 1.5 | 1,5; 0.5 | 0,500; 1234567 | 1.234.567
500 | In 2020 500 came; 0.5 | .5; 5 | Done.5; 3 | 1, 2, 3; 1.5 | 1 1/2; 1.5 | 1½; 1.5 | 1-1/2
-1.5 | -1 1/2; 0.75 | ¾; 2.5 | 2 and a half; 0.5 | \\frac{1}{2}; 0.5 | 1 / 2; 3000000 | 3 million
2.5 billion | 2,500,000,000; 3000 | 3k; 3000000 | $3M; 3000000 | $3m; 1200000000 | £1.2bn
200000 | 2 lakh; 30000 | 3万; 35000 | 3万5千; 3000000 | 3 Millionen; 24 | 2 dozen
1200000 | 1 million 200 thousand; 1500 | 1.5 \u00d7 10³; 1500 | 1.5e3; 0.0015 | 1.5 x 10^-3; 1024 | 2^10
100 | 10²; 1500 | $1.5 \\times 10^{3}$; -3 | 答案是-3; -3 | \u22123; -3 | \u20133; -3 | \uff0d\uff13
-3 | x=-3; -3 | $-3; -3 | minus 3; -3 | 负3; -3 | \u2212 3; -1200 | ($1,200); 3 | - 3; 3 | (3)
3 | Answer - 3; 3 | **3**; 3 | <answer>3</answer>; 3 | so -> 3; 3 | +3; 3 | It is 3!; 25 | twenty-five
105 | One hundred and five dollars; -5 | minus five; 2.5 | two and a half; 1 | The answer is one.
500000 | half a million; 0.75 | three quarters; 2/3 | two thirds; 0.5 | half; 12 | a dozen
3.5 | three point five; 123 | 一百二十三; 3 | 答案是三。; 20500 | 两万零五百; 1/3 | 三分之一; 42 | ٤٢; 42 | ४२
3.5 | \u0663\u066b\u0665; 5 km | 5000 m; 5 km | 5; 2.5 hours | 2 hours 30 minutes; 100 °C | 212 °F
25 °C | 25 degrees; $0.50 | 50 cents; 60 mph | 60 miles per hour; 8 hours | 8 hours per day
$5 | 5 dollars; £5 | 5 pounds; 5 m | 5 in total; 3 | 3m; 5 apples | 5 fruits; 50 | 50%; 0.5 | 50%
50% | 50 percent; 50% | 0.5; 5 | 5 ± 2; 3 | 3 out of 5; 5 | It rose from 3 to 5
18 | \\boxed{18} after 3 steps; 1000 | \\boxed{1{,}000}; 12 | 3*4=<<3*4=12>>12; 5 | a 5-day trip
4 | 3 cats and 4 dogs
7 | 7 dozen eggs; 6 | 6 pm; 6 pm | 6 P.M.
42 | 42 [1]; 3000000000 | $3 B; 3000 m | 3千米; -5 | -**5**; -5 | 5 degrees below zero; 90 min | 1h30m
70 inches | 5'10"; 5 kg | 5 kilos; 6 | 12 / 2 = 6
"""
UNEQUAL = """
25 m² | 99 m²; 2 | 25 m²; 1 000 | 9 000; 0 | 9 000; 1 1/2 | 3 1/2; 0.5 | 3 1/2; 1½ | 3½; 5.5 | 1½
102 | 10²; 3 | 10^3; 3 million | 3 billion; 3 | 3 million; 3 | 3k; 3 | 3万; 3万 | 3亿; 3 | three million
5 | twenty-five; 3 | 3 млн; 3 | 答案是-3; 3 | \u20133; 3 | negative 3; 3 | 负三; 5 | 1,5; 15 | 1,5
234.5 | 1.234,5; 3 | 1,2,3; 1.2 | 1.2.3; 30 | 11:30; 11 | 11:30; 5 a.m. | 5 PM; 31 | 2025-01-31
2025 | 31/01/2025; 5 | 3-5; 5 | 3\u20135; -5 | 3 -5; 5 | 3 to 5; 5 | 3 or 5; 5 | between 3 and 5
5 | $3-$5; 5 | 3%-5%; 5 | 3 + 5; 5 | 3 x 5; 5 | 3x5; 5 | <5; 5 | more than 5; 2 | √2; 2 | 2π; 2 | 5 ± 2
5 km | 5 m; 5 kg | 5 km; 5 m | 5 m²; 5 hours | 5 minutes; 20 °C | 20 °F; $5 | €5; 5 dollars | 5 cents
5 MB | 5 GB; 30 | 2 hours 30 minutes; 5% | 5‰; 2 | H2O; 1 | No one knows.; 1 | 不一定; 1 | 1/0; 2 | [1, 2]
2 | x^2; 2 | Wait a second; 1000000000000.25 | 1000000000000.75
5公里 | 5米; 5 км | 5 м; 0 | 0xFF; 1 | 1h30; 2024 | January 5, 2024; 5 | not 5; 2 | x/2; 2 | \\frac{x}{2}; 3 | 3T
"""


@pytest.mark.parametrize(("label", "answer"), pairs(EQUAL))
def test_one_quantity_however_it_is_written(label, answer):
    assert score(label, answer) == 1


@pytest.mark.parametrize(("label", "answer"), pairs(UNEQUAL))
def test_part_of_a_quantity_is_not_the_quantity(label, answer):
    assert score(label, answer) == 0


@pytest.mark.parametrize(
    "label", ["10:30", "3-5", "3 or 4", "2025-01-31", "1.2.3", "2 + 3 = 5", "<5", "(5)", "", None, [1, 2]]
)
def test_a_label_that_is_not_one_number_is_refused(label):
    with pytest.raises(MetricError, match="no clear number"):
        score(label, "5")


@pytest.mark.parametrize("answer", [0.25, Decimal("0.250"), Fraction(1, 4), numpy.float32(0.25), [0.25]], ids=repr)
def test_typed_numbers(answer):
    assert (score("1/4", answer), score("25", answer)) == (1, 0)


def test_the_tolerance_is_in_the_labels_unit():
    assert [score("5 km", answer, tolerance=0.1) for answer in ("5050 m", "5200 m")] == [1, 0]


def test_any_number_in_any_style_equals_itself_and_not_its_neighbours():
    draw = random.Random(0)
    styles = [{}, {",": ""}, {",": " "}, {",": "'"}, {",": ".", ".": ","}, {",": "\u00a0", ".": ",", "-": "\u2212"}]
    for _ in range(300):
        number = Decimal(draw.choice([-1, 1]) * draw.randrange(1, 10 ** draw.randrange(1, 12))) / 100
        written = f"{number:,.2f}".translate(str.maketrans(draw.choice(styles)))
        answer = draw.choice(["{}", "After 2 steps: {} m².", "结果是{}元", "**{}**"]).format(written)
        scores = [score(str(label), answer) for label in (number, -number, number + 1000, number * 10)]
        assert scores == [1, 0, 0, 0], answer


@pytest.mark.parametrize("piece", ["1 ", "1,", "9", "-", "\\boxed{", "*a ", "1/", "one ", "####", "$1", "a.", "九"])
def test_a_runaway_reply_is_graded_quickly(piece):
    started, row = time.process_time(), dspy.Example(answer="7")
    for grader in (graders.numeric(), graders.exact_match(), graders.f1()):
        assert grader(row, dspy.Prediction(answer=piece * 6000)) == 0
    assert time.process_time() - started < 2
