"""When an output equals a label, given that labels from a table are text and outputs may be typed."""

import json
import numbers
import re
import unicodedata
from collections.abc import Mapping
from enum import Enum
from fractions import Fraction
from functools import partial
from typing import Any

from pydantic import BaseModel

_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "pass"), True) | dict.fromkeys(
    ("false", "no", "n", "0", "fail"), False
)
_DIGITS = r"(?:(?<![\w)])-)?[$€£]?(?:(?<![\w.])\.)?\d+"
_TOKEN = re.compile(rf"{_DIGITS}(?:[.,:/-]\d+)*|[^\W_]+[+#-]*(?![^\W_])|[^\W_]+|\S")
_NUMBER = re.compile(rf"{_DIGITS}(?:[.,]\d+)*(?:e[+-]?\d{{1,3}}\b|/[1-9]\d*)?")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")


def words(value: Any) -> list[str]:
    """Text without case, spacing, punctuation or a leading article. Signs and marks within numbers stay."""
    text = _folded(value)
    bare = re.sub(r"^\W*(?:the|an?)\s+(?=\w\w)|(?<=[^\W\d])[.'\u2019](?=[^\W\d])", "", text)
    tokens = [token for token in _TOKEN.findall(bare) if len(token) > 1 or not _is_punctuation(token)]
    return tokens or text.split()


def alternatives(label: Any) -> list[Any]:
    """A label that is a list offers several right answers."""
    parsed = structured(label)
    return list(parsed) if isinstance(parsed, list | tuple | set) and parsed else [label]


def structured(value: Any) -> Any:
    """The value as plain data: a cell that holds a JSON list or object is that list or object."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def same(actual: Any, label: Any, *, loose: bool = True) -> bool:
    """Equality across types. Two texts are compared by their `words` if `loose`, and to the letter if not."""
    equal = partial(same, loose=loose)
    actual, label = structured(actual), structured(label)
    if isinstance(actual, Mapping) and isinstance(label, Mapping):
        given = {str(key): value for key, value in actual.items()}
        return given.keys() == set(map(str, label)) and all(equal(given[str(key)], label[key]) for key in label)
    if isinstance(actual, list | tuple) and isinstance(label, list | tuple):
        return len(actual) == len(label) and all(map(equal, actual, label))
    if isinstance(actual, set | frozenset) and isinstance(label, list | tuple | set):
        return len(actual) == len(label) and all(any(equal(one, other) for other in label) for one in actual)
    if isinstance(actual, Mapping | list | tuple) or isinstance(label, Mapping | list | tuple):
        return False
    if isinstance(actual, bool) or isinstance(label, bool):
        return truth(actual) == truth(label)
    if isinstance(actual, numbers.Number) or isinstance(label, numbers.Number):
        return close(_whole_number(actual), _whole_number(label))
    return words(actual) == words(label) if loose else str(actual or "").strip() == str(label or "").strip()


def truth(value: Any) -> bool | None:
    return _TRUTHS.get(" ".join(words(value)).removesuffix(".0"))


def last_number(value: Any) -> Fraction | None:
    """None if there is no number, or if its commas do not mark thousands: "1,5" could be one number or two."""
    found = _NUMBER.findall(_folded(value))
    digits = re.sub("[$€£]", "", found[-1]) if found else ""
    try:
        return Fraction(digits.replace(",", "") if _THOUSANDS.fullmatch(digits) else digits)
    except ValueError:
        return None


def close(actual: Fraction | None, label: Fraction | None, tolerance: float = 0.0, relative: float = 0.0) -> bool:
    if actual is None or label is None:
        return False
    gap = abs(actual - label)
    # Fractions are allowed a float's rounding error; whole numbers, which may be long ids, are not.
    rounding = 0 if actual.denominator == label.denominator == 1 else abs(label) / 10**12
    return gap <= max(Fraction(str(tolerance)), Fraction(str(relative)) * abs(label)) + rounding


def _whole_number(value: Any) -> Fraction | None:
    text = _folded(value).removesuffix(".")
    return last_number(text) if _NUMBER.fullmatch(text) else None


def _folded(value: Any) -> str:
    text = "" if value is None else str(value.value if isinstance(value, Enum) else value)
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").casefold().strip()


def _is_punctuation(character: str) -> bool:
    return character == "`" or unicodedata.category(character).startswith("P")
