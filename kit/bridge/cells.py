"""Reading a table's text as a value of a declared type."""

import ast
import dataclasses
import datetime
import json
import re
import types
import typing
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from typing_extensions import is_typeddict

_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_SCALARS = (int, float, Decimal, UUID, PurePath, Enum, *_TIMES)
_MENDS = {
    bool: "Write true or false",
    int: "Write a whole number like 1234",
    float: "Write a number like 1234.5",
    Decimal: "Write a number like 1234.5",
    datetime.datetime: "Write it like 2025-01-31 14:30",
    datetime.date: "Write it like 2025-01-31",
    datetime.time: "Write it like 14:30",
}


class Cell(str):
    """A table's cell that may stand for something other than text: an empty one, or one that looks like JSON."""

    __slots__ = ()


def cell(text: str) -> str:
    return Cell(text) if text.lstrip()[:1] in ("", "[", "{") else text


def written_value(text: str) -> Any:
    """The value that the text spells in JSON, or in Python as pandas writes it. Otherwise the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.lstrip().startswith(("[", "{", "(")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(text.strip()), list | tuple | set | dict):
                return value
    return text


class CellType:
    """A type annotation, and how to read text as it."""

    def __init__(self, annotation: Any) -> None:
        options = list(_options(annotation))
        self.optional = type(None) in options
        self.options = [option for option in options if option is not type(None)]
        self.classes = [get_origin(option) or option for option in self.options]
        self.takes_text = any(map(_takes_text, self.options))
        self.containers = tuple(filter(None, map(_container, self.classes)))
        self.holds_objects = any(map(_holds_objects, self.options))

    def __str__(self) -> str:
        return " | ".join(str(one) if get_args(one) else getattr(one, "__name__", str(one)) for one in self.options)

    @property
    def mend(self) -> str:
        first = self.classes[0]
        if self.containers:
            return "Write it as JSON, like " + ('["a", "b"]' if self.containers[0] is list else '{"key": "value"}')
        choices = [member.value for member in first] if _is(first, Enum) else get_args(self.options[0])
        return f"Write one of {', '.join(map(str, choices))}" if choices else _MENDS.get(first, "Correct the value")

    def read(self, text: str) -> Any:
        """The value as a JSON file would hold it. Raises `ValueError` if the text is no such value."""
        bare = text.strip()
        if self.takes_text and not isinstance(text, Cell):
            return text
        if not bare and self.optional:
            return None
        value = written_value(bare)
        if isinstance(value, tuple | set):
            value = list(value)
        if isinstance(value, self.containers):
            return value
        if self.takes_text:
            return str(text)
        if self.optional and bare.lower() in ("null", "none"):
            return None
        if not bare and self.containers:
            return self.containers[0]()
        if type(value) in (bool, int, float) and type(value) in self.classes:
            return value
        if type(value) is int and float in self.classes:
            return value
        for option in self.options:
            with suppress(ValueError):
                return _scalar(option, bare)
        raise ValueError(text)

    def build(self, value: Any) -> Any:
        """The declared objects, such as dates and models, from the JSON values that stand for them."""
        if not self.holds_objects or self._adapter is None or not isinstance(value, str | int | list | dict):
            return value
        return value if self.takes_text and isinstance(value, str) else self._adapter.validate_python(value)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        with suppress(PydanticUserError):  # A type that pydantic cannot build gets the value as it is.
            return TypeAdapter(typing.Union[tuple(self.options)])  # type: ignore[arg-type]  # noqa: UP007
        return None


def _scalar(option: Any, text: str) -> Any:
    if get_origin(option) is Literal or _is(option, Enum):
        named = [(one, one) for one in get_args(option)] or [(one.name, one.value) for one in option]
        matches = [value for _, value in named if str(value) == text]
        matches += [value for name, value in named if text.lower() in (str(name).lower(), str(value).lower())]
        if matches:
            return matches[0]
    elif option in (bool, int, float):
        return _PLAIN[option].validate_python(_plain_number(text, whole=option is int))
    elif option is Decimal:
        return _plain_number(text, whole=False)
    elif _is(option, datetime.date) and (day := iso_date(text)):
        return day
    # Pydantic would take 20250131, or a spreadsheet's day number, for seconds since 1970.
    elif _is(option, _SCALARS) and not (_is(option, _TIMES[:2]) and re.fullmatch(r"[-\d]\d*\.?\d*", text)):
        return text
    raise ValueError(text)


_PLAIN: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (bool, int, float)}


def _plain_number(text: str, *, whole: bool) -> str:
    """A number without a spreadsheet's formatting. 1,250 and 1.000 mean different numbers in different countries."""
    text = re.sub(r"[\uff01-\uff5e\s]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = re.sub(r"[$€£¥₹]", "", text.replace("\N{MINUS SIGN}", "-")).strip()
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}" + (r"\.000" if whole else r",\d{3}"), text):
        raise ValueError(text)
    grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d+)?", text)
    return re.sub("[, ']", "", text) if grouped else text


def iso_date(text: str) -> str | None:
    """Only from forms in which the day cannot be taken for the month."""
    for form in ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"):
        with suppress(ValueError):
            return datetime.datetime.strptime(text, form).date().isoformat()
    return None


def _options(annotation: Any) -> Iterable[Any]:
    """The members of a union, without aliases and wrappers."""
    origin = get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        for member in get_args(annotation):
            yield from _options(member)
    elif origin is Annotated or getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        yield from _options(get_args(annotation)[0])
    elif inner := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        yield from _options(inner)
    else:
        yield annotation


def _takes_text(option: Any) -> bool:
    """Also true of a type that says nothing of how it is written, such as `Any` or an image."""
    if get_origin(option) is Literal:
        return all(isinstance(choice, str) for choice in get_args(option))
    kind = get_origin(option) or option
    return not (_is(kind, _SCALARS) or _container(kind))


def _container(kind: Any) -> type | None:
    """The JSON container that stands for this class."""
    if not isinstance(kind, type) or issubclass(kind, str | bytes | Enum) or kind.__module__.startswith("dspy."):
        return None
    if issubclass(kind, Mapping | BaseModel) or dataclasses.is_dataclass(kind):
        return dict
    return list if kind is Iterable or (issubclass(kind, Collection) and not hasattr(kind, "shape")) else None


def _holds_objects(option: Any) -> bool:
    """Whether a value of this type holds something that JSON cannot."""
    kind = get_origin(option) or option
    if kind in (bool, int, float, Literal) or is_typeddict(kind):
        return False
    if _is(kind, (*_SCALARS, tuple, set, frozenset)) or (_container(kind) is dict and not _is(kind, Mapping)):
        return True
    return any(_holds_objects(inner) for argument in get_args(option) for inner in _options(argument))


def _is(kind: Any, classes: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, classes)
