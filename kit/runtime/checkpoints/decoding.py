"""Stored bytes back into values. Only data classes are built: no function that a file names is ever called."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict
from datetime import datetime
from enum import Enum
from importlib import import_module
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus as stock
from langgraph.types import Send
from pydantic import BaseModel, SecretBytes, SecretStr

from kit.private.langgraph.checkpoints import SAFE_TYPES, DeltaSnapshot
from kit.runtime.checkpoints.classes import find_class
from kit.runtime.checkpoints.encoding import FACTORIES, NEEDS_VALIDATION, is_example
from kit.runtime.checkpoints.errors import StorageError

_STRICT = stock.JsonPlusSerializer(allowed_msgpack_modules=None)


def decode(data: bytes) -> Any:
    failures: list[Exception] = []

    def extend(code: int, payload: bytes) -> Any:
        try:
            return _extension(code, payload)
        except Exception as failure:
            failures.append(failure)  # The unpacker replaces what is raised here with an error of its own.
            raise

    try:
        return ormsgpack.unpackb(data, ext_hook=extend, option=ormsgpack.OPT_NON_STR_KEYS)
    except ValueError as error:
        cause = failures[0] if failures else error
    if isinstance(cause, StorageError):
        raise cause
    raise StorageError(
        f"A stored value cannot be read ({cause}). Either its class has changed or the database is damaged; "
        "nothing was altered. Restore the class or a backup."
    ) from cause


def _extension(code: int, data: bytes) -> Any:
    if code == stock.EXT_DELTA_SNAPSHOT:
        return DeltaSnapshot(decode(data))
    if code == stock.EXT_NUMPY_ARRAY:
        return _STRICT.loads_typed(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))
    module, name, payload, *rest = decode(data)
    extras: Any = rest[0] if rest else {}
    if code == stock.EXT_PYDANTIC_V2:
        return _model(find_class(module, name), payload, extras)
    if (module, name) in SAFE_TYPES:
        return _standard(getattr(import_module(module), name), code, payload)
    return _data_object(find_class(module, name), payload, extras)


def _standard(build: Any, code: int, payload: Any) -> Any:
    if build is datetime:
        return datetime.fromisoformat(payload)
    if build is Send:
        return Send(payload[0], payload[1], timeout=payload[2] if len(payload) > 2 else None)
    if code == stock.EXT_CONSTRUCTOR_POS_ARGS:
        return build(*payload)
    return build(**payload) if code == stock.EXT_CONSTRUCTOR_KW_ARGS else build(payload)


def _model(cls: type, fields: Any, fields_set: list[str] | str) -> BaseModel:
    if not issubclass(cls, BaseModel):
        raise _refusal(cls)
    if fields_set == NEEDS_VALIDATION:
        return cls.model_validate(fields, by_name=True)
    # The fields were valid when stored, and a validator that transforms them must not run twice.
    return cls.model_construct(_fields_set=set(fields_set), **fields)


def _data_object(cls: Any, payload: Any, extras: dict[str, Any]) -> Any:
    if issubclass(cls, Enum) or cls in (tuple, dict, Counter, OrderedDict, SecretStr, SecretBytes):
        return cls(payload)
    if cls is defaultdict:
        return defaultdict(FACTORIES[extras["factory"]], payload[1])
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls, payload | extras)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls._make((cls._field_defaults | payload)[name] for name in cls._fields)
    if is_example(cls):
        example = cls.from_completions(extras["completions"]) if "completions" in extras else cls()
        for key, value in payload.items():
            example[key] = value
        return example.with_inputs(*extras["inputs"]) if "inputs" in extras else example
    raise _refusal(cls)


def _dataclass(cls: Any, attributes: dict[str, Any]) -> Any:
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name not in attributes and field.default is not dataclasses.MISSING:
            attributes[field.name] = field.default
        elif field.name not in attributes and field.default_factory is not dataclasses.MISSING:
            attributes[field.name] = field.default_factory()
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


def _refusal(cls: type) -> StorageError:
    return StorageError(
        f"A stored value asks for {cls.__module__}.{cls.__qualname__}, which is not a data class, so it was not "
        "built. Check where the database came from."
    )
