"""Values into LangGraph's msgpack layout: `(module, name, payload)`, plus a fourth item that stock readers skip."""

import dataclasses
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from enum import Enum
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus as stock
from langgraph.types import Interrupt, Send
from pydantic import BaseModel, SecretBytes, SecretStr

from kit.private.langgraph.checkpoints import SAFE_TYPES, DeltaSnapshot, stock_encoding
from kit.runtime.checkpoints.classes import name_of
from kit.runtime.checkpoints.errors import Unstorable

_OPTIONS = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
    | ormsgpack.OPT_REPLACE_SURROGATES
)
_DEEPEST = 64
_TOO_DEEP = f"it contains itself, or objects nested more than {_DEEPEST} deep"
_BASES: dict[type, Any] = {dict: dict, list: list, str: str.__str__, int: int.__int__, float: float.__float__}
FACTORIES = {factory.__name__: factory for factory in (*_BASES, set)}
NEEDS_VALIDATION = "model_validate_json"


class Boxed:
    """Stored as the value inside it. It keeps a scalar away from a saver that would put it into JSON."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Pairs:
    """A dict whose keys the packer would turn into text, such as enums and dates."""

    def __init__(self, pairs: list[list[Any]]) -> None:
        self.pairs = pairs


def encode(value: Any, depth: int = 0) -> bytes:
    if depth > _DEEPEST:
        raise Unstorable(_TOO_DEEP)
    failures: list[Unstorable] = []
    extended: dict[int, tuple[Any, Any]] = {}  # So that a second attempt does not encode nested objects again.

    def extend(item: Any) -> Any:
        try:
            if id(item) not in extended:
                extended[id(item)] = item, _with_plain_keys(_extension(item, depth + 1))
            return extended[id(item)][1]
        except Unstorable as failure:
            failures.append(failure)  # The packer replaces what is raised here with an error of its own.
            raise

    with suppress(ormsgpack.MsgpackEncodeError):
        return ormsgpack.packb(value, default=extend, option=_OPTIONS)  # Nearly every key is text.
    try:
        if not failures:
            return ormsgpack.packb(
                _with_plain_keys(value), default=extend, option=_OPTIONS | ormsgpack.OPT_NON_STR_KEYS
            )
    except ormsgpack.MsgpackEncodeError as error:
        failures.append(Unstorable(str(error)))
    except RecursionError:
        failures.append(Unstorable(_TOO_DEEP))
    raise failures[0] from None


def _with_plain_keys(value: Any) -> Any:
    if type(value) is list:
        return [_with_plain_keys(item) for item in value]
    if type(value) is not dict:
        return value
    if all(key is None or type(key) in (str, int, float, bool, bytes) for key in value):
        return {key: _with_plain_keys(item) for key, item in value.items()}
    return _Pairs([[key, item] for key, item in value.items()])


def _extension(value: Any, depth: int) -> Any:
    if isinstance(value, BaseModel):
        return ormsgpack.Ext(stock.EXT_PYDANTIC_V2, _model(value, depth))
    if isinstance(value, Boxed):
        return value.value
    if isinstance(value, _Pairs):
        return ormsgpack.Ext(stock.EXT_CONSTRUCTOR_SINGLE_ARG, encode(["builtins", "dict", value.pairs], depth))
    if type(value) is tuple and value and isinstance(value[0], Interrupt):
        return list(value)  # As a stock saver stores it, so that one reads a paused thread with no warning.
    if isinstance(value, DeltaSnapshot):
        return ormsgpack.Ext(stock.EXT_DELTA_SNAPSHOT, encode(value.value, depth))
    if parts := _composite(value):
        code, *payload = parts
        return ormsgpack.Ext(code, encode([*name_of(type(value)), *payload], depth))
    return _leaf(value)


def _model(model: BaseModel, depth: int) -> bytes:
    cls = type(model)
    name = name_of(cls.__pydantic_generic_metadata__["origin"] or cls)
    declared = cls.__pydantic_fields__
    fields = {key: value for key, value in vars(model).items() if key in declared} | (model.model_extra or {})
    try:
        # Field by field, not `model_dump`, which would flatten subclasses and turn an Image into prompt text.
        return encode([*name, fields, list(model.model_fields_set)], depth)
    except Unstorable as failure:
        try:
            dumped = model.model_dump(mode="json", round_trip=True, by_alias=True, warnings="error")
            faithful = cls.model_validate(dumped) == model
        except TypeError, ValueError:
            faithful = False
        if not faithful:
            raise failure from None
        return encode([*name, dumped, NEEDS_VALIDATION], depth)


def _composite(value: Any) -> tuple[Any, ...] | None:
    if type(value) in (tuple, set, frozenset):
        return stock.EXT_CONSTRUCTOR_SINGLE_ARG, list(value)
    if type(value) in (Counter, OrderedDict):
        return stock.EXT_CONSTRUCTOR_SINGLE_ARG, dict(value)
    if type(value) is defaultdict and (factory := value.default_factory) and factory in FACTORIES.values():
        return stock.EXT_CONSTRUCTOR_POS_ARGS, [None, dict(value)], {"factory": factory.__name__}
    if type(value) is deque:
        return stock.EXT_CONSTRUCTOR_POS_ARGS, [list(value), value.maxlen]
    if isinstance(value, Enum):
        return stock.EXT_CONSTRUCTOR_SINGLE_ARG, value.value
    if isinstance(value, Send):
        return stock.EXT_CONSTRUCTOR_POS_ARGS, [value.node, value.arg, *([value.timeout] if value.timeout else [])]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return stock.EXT_CONSTRUCTOR_KW_ARGS, value._asdict()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        attributes = getattr(value, "__dict__", {}).items()
        derived = {key: item for key, item in attributes if key not in fields and not key.startswith("__")}
        return stock.EXT_CONSTRUCTOR_KW_ARGS, fields, derived
    if is_example(type(value)):
        return stock.EXT_CONSTRUCTOR_SINGLE_ARG, dict(value.items(include_dspy=True)), _example_extras(value)
    return None


def is_example(cls: type) -> bool:
    examples = sys.modules.get("dspy.primitives.example")  # A graph without DSPy should not pay to import it.
    return examples is not None and issubclass(cls, examples.Example)


def _example_extras(example: Any) -> dict[str, Any]:
    if isinstance(example, sys.modules["dspy"].Prediction):
        return {"completions": dict(example.completions.items())} if len(example.completions or ()) > 1 else {}
    try:
        return {"inputs": example.inputs().keys(include_dspy=True)}
    except ValueError:
        return {}


def _leaf(value: Any) -> Any:
    cls = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.number | numpy.bool_):
        return value.item()
    if base := next((base for base in _BASES if isinstance(value, base)), None):
        return _BASES[base](value)
    is_array = numpy and cls is numpy.ndarray and not value.dtype.hasobject
    is_known = cls in (re.Pattern, SecretStr, SecretBytes) or (cls.__module__, cls.__name__) in SAFE_TYPES
    if is_array or is_known or isinstance(value, BaseException):
        return stock_encoding(value)
    raise Unstorable(f"a {cls.__module__}.{cls.__qualname__} has no stored form")
