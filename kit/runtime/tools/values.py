"""Arguments and results as JSON that reads the same in every process."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import dspy
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python


def jsonable(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping | dspy.Example):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # their order changes from process to process
        return sorted(map(jsonable, value), key=repr)
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, dspy.Tool | Iterator):  # one holds a function, and the other would be used up
        return str(value)
    if isinstance(value, BaseModel):
        return jsonable(value.root if isinstance(value, RootModel) else _fields(value))
    try:
        return to_jsonable_python(value, bytes_mode="base64", fallback=str)
    except ValueError:
        return str(value)


def digest(*parts: Any) -> str:
    """32 hex digits, the form that LangGraph expects of an interrupt's id.

    Stored effect keys are made of these. `kit.values.digest` would give other keys for sets, aliased fields and NaN.
    """
    return hashlib.sha256(json.dumps(jsonable(parts), sort_keys=True).encode()).hexdigest()[:32]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)


def _fields(model: BaseModel) -> dict[str, Any]:
    """Not `model_dump`, whose custom serializers would fix the order of the sets inside."""
    declared = {name: field for name, field in type(model).model_fields.items() if not field.exclude}
    return {field.alias or name: getattr(model, name) for name, field in declared.items()} | (model.model_extra or {})
