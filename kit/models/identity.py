"""Telling two models or requests apart, so that neither is served the other's cached replies."""

import dataclasses
import datetime
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, TypeAdapter

from kit.values import digest

_VALUES = (PurePath, bytes, Enum, Number, UUID, re.Pattern, range, datetime.date, datetime.time, datetime.timedelta)
# These change how a chat model is watched or reached, and not what it replies.
_UNSENT = {"cache", "callbacks", "max_retries", "metadata", "profile", "rate_limiter", "tags", "verbose"}


class _Unrepeatable(Exception):
    pass


@dataclasses.dataclass
class _Known:
    settings: dict[str, str | None] = dataclasses.field(default_factory=dict)
    state: set[str] = dataclasses.field(default_factory=set)  # what the model itself changes, like a call counter
    calls_in_flight: int = 0


_known: dict[int, _Known] = {}
_lock = threading.RLock()


def fingerprint(value: Any) -> str | None:
    """A digest of the whole value, or None when it holds an iterator and so will not behave the same way twice."""
    try:
        return digest(_describe(value), 64)
    except _Unrepeatable, RecursionError:
        return None


def identity(model: object) -> str | None:
    """A name that is the same in every process, or None for a model that plays out an iterator and cannot be cached.

    It is the model's `cache_identity` attribute, or else its class and its settings as they are now. What the model
    changes during its own calls is no setting.
    """
    if hasattr(model, "cache_identity"):
        return model.cache_identity and str(model.cache_identity)
    if is_a_providers(type(model)):
        return fingerprint([_class_name(type(model)), _attributes(model)])
    with _lock:
        known = _known_of(model)
        now = {name: fingerprint(value) for name, value in _attributes(model).items() if name not in known.state}
        if known.calls_in_flight:
            known.state |= {name for name, value in now.items() if value != known.settings.get(name, "")}
        else:
            known.settings = {name: value for name, value in known.settings.items() if name in known.state} | now
        return None if None in known.settings.values() else digest([_class_name(type(model)), known.settings], 64)


@contextmanager
def at_work(model: object) -> Iterator[None]:
    """Around a call of the model, so that `identity` can tell its own changes from the user's."""
    if (known := _known.get(id(model))) is None:
        yield
        return
    with _lock:
        known.calls_in_flight += 1
    try:
        yield
    finally:
        with _lock:
            identity(model)
            known.calls_in_flight -= 1


def _known_of(model: object) -> _Known:
    if id(model) not in _known:
        try:
            weakref.finalize(model, _known.pop, id(model), None)
        except TypeError:  # without a weak reference the id could be reused by another model
            return _Known()
        _known[id(model)] = _Known()
    return _known[id(model)]


def is_a_providers(kind: type) -> bool:
    return kind.__module__.startswith("langchain_") and not kind.__module__.startswith("langchain_core")


def _attributes(model: object) -> dict[str, Any]:
    attributes = dict(getattr(model, "__dict__", {}))
    if not isinstance(model, BaseModel):
        return attributes
    fields = {name: attributes.get(name) for name in type(model).model_fields if name not in _UNSENT}
    private = None if is_a_providers(type(model)) else model.__pydantic_private__
    return fields | (model.model_extra or {}) | (private or {})


def _describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What can be said of a value without its address in memory. Order is kept, since a schema's order is sent."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, type):
        return _describe(value.model_json_schema()) if issubclass(value, BaseModel) else _class_description(value)
    if isinstance(value, (str, *_VALUES)):
        return [type(value).__name__, str(value)]
    if isinstance(value, Iterator) and not hasattr(value, "fileno"):
        raise _Unrepeatable
    if id(value) in within:
        return within.index(id(value))
    inner = partial(_describe, within=(*within, id(value)))
    match value:
        case Mapping():
            return {"items": [[str(key), inner(item)] for key, item in list(value.items())]}
        case list() | tuple() | deque():
            return [inner(item) for item in list(value)]
        case set() | frozenset():
            return sorted(str(inner(item)) for item in list(value))
        case BaseModel():
            return [_class_name(type(value)), inner(_attributes(value) if hasattr(value, "invoke") else dict(value))]
        case FunctionType():
            return [_describe(value.__code__), inner(value.__defaults__), inner(list(_captured(value)))]
        case CodeType():
            return [value.co_qualname, value.co_code.hex(), value.co_names, inner(value.co_consts)]
        case MethodType():
            return [inner(value.__func__), inner(value.__self__)]
        case partial():
            return inner([value.func, value.args, value.keywords])
    return [_class_name(type(value)), inner(_contents(value))]


def _contents(value: Any) -> Any:
    kind = type(value)
    if dataclasses.is_dataclass(value) and not _is_installed(kind.__module__):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(kind, "tolist"):
        return value.tolist()
    if hasattr(kind, "SerializeToString") or hasattr(kind, "pb"):  # Google's messages
        return str(value)
    if isinstance(value, SimpleNamespace) or not _is_installed(kind.__module__):
        return getattr(value, "__dict__", None)
    # The rest of a library's object, such as a client's connections, differs from one process to the next.
    address = getattr(getattr(value, "meta", None), "endpoint_url", "")
    return [str(address), *(str(getattr(value, name, "")) for name in ("base_url", "name_or_path"))]


@cache
def _is_installed(module: str) -> bool:
    """Whether it is a library's, as against the user's own code."""
    folders = PurePath(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return module.partition(".")[0] in sys.stdlib_module_names or bool({"site-packages", "dist-packages"} & {*folders})


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a cell that is not filled yet
            yield cell.cell_contents


def _class_description(kind: type) -> Any:
    if issubclass(kind, dict) or dataclasses.is_dataclass(kind):  # a schema
        with suppress(Exception):
            return _describe(TypeAdapter(kind).json_schema())
    return _class_name(kind)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
