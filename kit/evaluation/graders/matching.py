"""When an output equals a label, given that labels from a table are text and outputs may be typed."""

import dataclasses
import datetime
import numbers
import re
from collections.abc import Mapping, Set
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

import dspy
from pydantic import BaseModel, TypeAdapter

from kit.bridge.cells import iso_date, written_value
from kit.evaluation.formats.common import is_blank
from kit.evaluation.graders.quantities import bare_number, close
from kit.evaluation.graders.words import same_words

_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "pass"), True) | dict.fromkeys(
    ("false", "no", "n", "0", "fail"), False
)
_PARSED = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, UUID)
_PARSERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in _PARSED}


def alternatives(label: Any) -> list[Any]:
    """A label that is a list offers several right answers."""
    parsed = structured(label)
    return list(parsed) if isinstance(parsed, list | tuple | Set) and parsed else [label]


def structured(value: Any) -> Any:
    """An object as its fields, an array as a list, and a cell that holds a list or an object as that."""
    if isinstance(value, str):
        return written_value(value) if value.lstrip().startswith(("[", "{")) else value
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, dspy.Example):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(type(value), "tolist") else value


def same(actual: Any, label: Any, *, loose: bool = True) -> bool:
    """Equality across types. Two texts are compared by their words if `loose`, and to the letter if not."""
    equal = partial(same, loose=loose)
    if isinstance(actual, Enum) or isinstance(label, Enum):
        return _same_member(actual, label, equal) if isinstance(actual, Enum) else _same_member(label, actual, equal)
    if isinstance(actual, list | tuple | Set) and isinstance(label, str):
        label = _items(label)
    texts = isinstance(actual, str) and isinstance(label, str)
    parsed = structured(actual), structured(label)
    if not texts or isinstance(parsed[0], str) == isinstance(parsed[1], str):
        actual, label = parsed
    if isinstance(actual, Mapping) and isinstance(label, Mapping):
        given = {str(key): value for key, value in actual.items()}
        return given.keys() == set(map(str, label)) and all(equal(given[str(key)], label[key]) for key in label)
    if isinstance(actual, list | tuple) and isinstance(label, list | tuple):
        return len(actual) == len(label) and all(map(equal, actual, label, strict=True))
    if isinstance(actual, list | tuple | Set) and isinstance(label, list | tuple | Set):
        covered = all(any(equal(one, other) for one in actual) for other in label)
        return covered and all(any(equal(one, other) for other in label) for one in actual)
    if isinstance(actual, Mapping | list | tuple | Set) or isinstance(label, Mapping | list | tuple | Set):
        return False
    return _same_scalar(actual, label, loose)


def truth(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip(" \n\t\"'*`.!").casefold().removesuffix(".0"))


def _same_scalar(actual: Any, label: Any, loose: bool) -> bool:
    if is_blank(actual) or is_blank(label):
        return is_blank(actual) and is_blank(label)
    if isinstance(actual, bool) or isinstance(label, bool):
        return truth(actual) == truth(label)
    if str(actual).strip() == str(label).strip():
        return True
    if isinstance(actual, numbers.Number) or isinstance(label, numbers.Number):
        return close(bare_number(actual), bare_number(label))
    for typed, other in ((actual, label), (label, actual)):
        if isinstance(typed, PurePath):
            return typed == type(typed)(str(other).strip())
        if kind := next((kind for kind in _PARSED if isinstance(typed, kind)), None):
            if isinstance(other, str):
                other = iso_date(text := other.strip().removesuffix(".")) or text
            try:  # Pydantic would take a bare number for seconds.
                return (kind is UUID or not str(other).isdigit()) and typed == _PARSERS[kind].validate_python(other)
            except ValueError:
                return False
    return loose and same_words(str(actual), str(label))


def _same_member(member: Enum, other: Any, equal: Any) -> bool:
    """A member answers to its value, and to its name unless that is another member's value."""
    if type(other) is type(member):
        return member is other
    if equal(member.value, other):
        return True
    named = any(equal(name, other) for name in (member.name, f"{type(member).__name__}.{member.name}"))
    return named and not any(equal(one.value, other) for one in type(member))


def _items(cell: str) -> Any:
    """A list as a cell holds it: in JSON or Python, or typed as "a, b"."""
    parsed = written_value(cell)
    if isinstance(parsed, list | tuple | set | dict):
        return parsed
    return [item.strip() for item in re.split(r"[,;|\n]", cell.strip().strip("[]")) if item.strip()]
