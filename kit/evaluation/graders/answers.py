"""Graders that compare what a run produced with a label."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Set
from enum import Enum
from typing import Any

from kit.evaluation.formats.common import is_blank
from kit.evaluation.graders.base import Grader, Target
from kit.evaluation.graders.fields import Expected, Label, label_reader, last_text, output
from kit.evaluation.graders.matching import alternatives, same, structured
from kit.evaluation.graders.quantities import Quantity, agree, final_answer, quantities
from kit.evaluation.graders.words import squad_words
from kit.evaluation.metric import Grade, MetricError


def exact_match(field: str = "answer", expected: Expected | None = None) -> Grader:
    """1 if the field equals the label, apart from case, spacing, a sentence's punctuation and a leading article."""
    label = _answer_reader(expected, field)

    def check(example: Any, prediction: Any) -> Grade:
        wanted = label(example)
        actual = output(prediction, field, may_be_none=any(map(is_blank, alternatives(wanted))))
        return _verdict(_matches(actual, wanted), field, actual, wanted)

    return Grader("exact_match", check, [label], [field], lambda example: [_target(field, label(example))])


def f1(field: str = "answer", expected: Expected | None = None) -> Grader:
    """SQuAD's F1: the harmonic mean of precision and recall over the words of the field and of the label."""
    label = _answer_reader(expected, field)

    def check(example: Any, prediction: Any) -> Grade:
        wanted = label(example)
        actual = output(prediction, field, may_be_none=any(map(is_blank, alternatives(wanted))))
        if (type(actual) is not str or actual == wanted) and _matches(actual, wanted):
            return _verdict(True, field, actual, wanted)
        options = [wanted] if isinstance(actual, list | tuple | Set) else alternatives(wanted)
        return max((_overlap(field, actual, one) for one in options), key=lambda grade: grade.score)

    return Grader("f1", check, [label], [field], lambda example: [_target(field, label(example))])


def numeric(
    field: str = "answer", expected: Expected | None = None, *, tolerance: float = 0.0, relative: float = 0.0
) -> Grader:
    """1 if the last quantity in the field is within `tolerance`, or the share `relative`, of the label."""
    read = _answer_reader(expected, field)

    def stated(example: Any) -> Any:
        written = read(example)
        return final_answer(written) if isinstance(written, str) else written

    def label(example: Any) -> Quantity:
        found = quantities(stated(example))
        # Where one label is 1,5, another that reads 1,500 would silently be taken a thousand times too large.
        bracketed = re.fullmatch(r"\([\d.]+\)", str(stated(example)).strip())  # Negative, but only in accounts.
        if len(found) != 1 or found[0].value is None or found[0].decimal_comma or bracketed:
            mend = "Write one number, like 1234.5 or 1,234.5, or grade it with exact_match."
            raise MetricError(f"The label {stated(example)!r:.80} has no clear number. {mend}")
        return found[0]

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), output(prediction, field)
        found = quantities(actual.value if isinstance(actual, Enum) else actual)
        several = isinstance(structured(actual), list | tuple | Set) and len(found) > 1
        passed = bool(found) and not several and agree(found[-1], wanted, tolerance, relative)
        return _verdict(passed, field, actual, read(example))

    return Grader("numeric", check, [label], [field], lambda example: [_target(field, stated(example))])


def outside_state(read: Callable[[Any, Any], Any], expected: Expected = "expected") -> Grader:
    """1 if the world ends up as the label says, whatever the run claims. `read(example, prediction)` looks at it."""
    label = label_reader(expected)

    def check(example: Any, prediction: Any) -> Grade:
        wanted, actual = label(example), read(example, prediction)
        return _verdict(same(actual, wanted, loose=False), "outside state", actual, wanted)

    return Grader("outside_state", check, [label])


def _answer_reader(expected: Expected | None, field: str) -> Label:
    read = label_reader(expected, field)
    return lambda example: last_text(read(example))


def _target(field: str, label: Any) -> Target:
    return Target(field, label, alternatives(label)[0])


def _matches(actual: Any, wanted: Any) -> bool:
    options = alternatives(wanted)
    if isinstance(actual, list | tuple | Set):  # Part of a list is not one of several right answers.
        options = [one for one in options if isinstance(one, list | tuple | Set)]
    return any(same(actual, one) for one in [wanted, *options])


def _verdict(passed: bool, what: str, actual: Any, wanted: Any) -> Grade:
    if passed:
        return Grade(1.0, feedback=f"The {what} {actual!r:.300} is right.")
    return Grade(0.0, feedback=f"The {what} is {actual!r:.300}, but should be {wanted!r:.600}.")


def _overlap(field: str, actual: Any, wanted: Any) -> Grade:
    given, needed = Counter(squad_words(_text(actual))), Counter(squad_words(_text(wanted)))
    if not given or not needed or isinstance(actual, int | float):
        return _verdict(same(actual, wanted), field, actual, wanted)
    if given == needed:
        return _verdict(True, field, actual, wanted)
    score = 2 * (given & needed).total() / (given.total() + needed.total())
    faults = {"Missing words": needed - given, "Extra words": given - needed}
    details = "".join(f" {name}: {' '.join(found):.300}." for name, found in faults.items() if found)
    return Grade(score, feedback=f"The {field} is {actual!r:.300}, but should be {wanted!r:.600}.{details}")


def _text(value: Any) -> str:
    """The values alone: the names of an object's fields would overlap in every answer."""
    value = structured(value.value if isinstance(value, Enum) else value)
    if isinstance(value, Mapping | list | tuple | Set):
        return " ".join(map(_text, value.values() if isinstance(value, Mapping) else value))
    return "" if value is None else str(value)
