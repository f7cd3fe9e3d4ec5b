"""Telling two models apart when they share a name, so that neither is served the other's cached replies."""

import hashlib
import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

from pydantic import BaseModel

_MAX_DEPTH = 4

_first_seen: dict[int, str | None] = {}


class _Unrepeatable(Exception):
    pass


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_describe).encode()).hexdigest()


def fingerprint(value: Any) -> str | None:
    """A digest, or None when the value holds an iterator and so will not behave the same way twice."""
    try:
        return digest(value)
    except _Unrepeatable:
        return None


def identity(model: object) -> str | None:
    """A name that is the same in every process, or None for a model that plays out an iterator and cannot be cached.

    It is the model's `cache_identity` attribute, or else its class and settings as they were before its first call,
    which keeps call counters out of it.
    """
    if stated := getattr(model, "cache_identity", None):
        return str(stated)
    if id(model) in _first_seen:
        return _first_seen[id(model)]
    name = fingerprint([_class_name(type(model)), MappingProxyType(getattr(model, "__dict__", {}))])
    with suppress(TypeError):  # without a weak reference the id could be reused by another model
        weakref.finalize(model, _first_seen.pop, id(model), None)
        name = _first_seen.setdefault(id(model), name)
    return name


def _describe(value: Any, depth: int = 0) -> Any:
    """What can be said of a value without its address in memory."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return value.model_json_schema() if issubclass(value, BaseModel) else _class_name(value)
    if isinstance(value, PurePath | bytes):
        return str(value)
    if isinstance(value, Iterator) and not hasattr(value, "fileno"):
        raise _Unrepeatable
    if depth > _MAX_DEPTH:
        return _class_name(type(value))
    inner = partial(_describe, depth=depth + 1)
    match value:
        case Mapping():
            return {str(key): inner(item) for key, item in list(value.items())}
        case list() | tuple():
            return [inner(item) for item in value]
        case set() | frozenset():
            return sorted(str(inner(item)) for item in value)
        case BaseModel():
            return [_class_name(type(value)), inner(vars(value))]
        case FunctionType():
            return [_describe(value.__code__), inner(value.__defaults__), inner(list(_captured(value)))]
        case CodeType():
            return [value.co_qualname, value.co_code.hex(), value.co_names, inner(value.co_consts)]
        case MethodType():
            return [inner(value.__func__), inner(value.__self__)]
        case partial():
            return inner([value.func, value.args, value.keywords])
    return [_class_name(type(value)), *(str(getattr(value, name, "")) for name in ("base_url", "name_or_path"))]


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a cell that is not filled yet
            yield cell.cell_contents


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
