"""Graders that compare what a run produced with a label."""

from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from kit.evaluation.graders.base import Expected, Grader, label_reader, output
from kit.evaluation.graders.matching import alternatives, close, last_number, same, words
from kit.evaluation.metric import Grade, MetricError


def exact_match(field: str = "answer", expected: Expected | None = None) -> Grader:
    """1 if the field equals the label, apart from case, spacing, punctuation and a leading article."""
    label = label_reader(expected or field)

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), output(prediction, field)
        passed = any(same(actual, one) for one in [wanted, *alternatives(wanted)])
        return _verdict(passed, field, actual, wanted)

    return Grader("exact_match", check, [label], [field])


def f1(field: str = "answer", expected: Expected | None = None) -> Grader:
    """The overlap in words between the field and the label: the harmonic mean of precision and recall."""
    label = label_reader(expected or field)

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), output(prediction, field)
        return max((_overlap(field, actual, one) for one in alternatives(wanted)), key=lambda grade: grade.score)

    return Grader("f1", check, [label], [field])


def numeric(
    field: str = "answer", expected: Expected | None = None, *, tolerance: float = 0.0, relative: float = 0.0
) -> Grader:
    """1 if the last number in the field is within `tolerance`, or the share `relative`, of the label's last number."""
    read = label_reader(expected or field)

    def label(example: Any) -> Fraction:
        number = last_number(read(example))
        if number is None:
            raise MetricError(f"The label {read(example)!r:.80} has no clear number. Write it like 1234.5 or 1,234.5.")
        return number

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), output(prediction, field)
        return _verdict(close(last_number(actual), wanted, tolerance, relative), field, actual, read(example))

    return Grader("numeric", check, [label], [field])


def outside_state(read: Callable[[Any, Any], Any], expected: Expected = "expected") -> Grader:
    """1 if the world ends up as the label says, whatever the run claims. `read(example, prediction)` looks at it."""
    label = label_reader(expected)

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), read(example, prediction)
        return _verdict(same(actual, wanted, loose=False), "outside state", actual, wanted)

    return Grader("outside_state", check, [label])


def _verdict(passed: bool, what: str, actual: Any, wanted: Any) -> Grade:
    if passed:
        return Grade(1.0, feedback=f"The {what} {actual!r:.300} is right.")
    return Grade(0.0, feedback=f"The {what} is {actual!r:.300}, but should be {wanted!r:.600}.")


def _overlap(field: str, actual: Any, wanted: Any) -> Grade:
    if same(actual, wanted):
        return _verdict(True, field, actual, wanted)
    given, needed = Counter(words(actual)), Counter(words(wanted))
    score = 2 * (given & needed).total() / max(given.total() + needed.total(), 1)
    faults = {"Missing words": needed - given, "Extra words": given - needed}
    details = "".join(f" {name}: {' '.join(found):.300}." for name, found in faults.items() if found)
    return Grade(score, feedback=f"The {field} is {actual!r:.300}, but should be {wanted!r:.600}.{details}")
