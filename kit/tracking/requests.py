"""A graph's inputs from what MLflow's scoring server makes of a request: arrays, or a data frame."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import PydanticUserError, TypeAdapter


def request_rows(request: Any, graph: Any) -> Any:
    """One input, or a list of them."""
    if hasattr(request, "to_dict"):
        kinds = _kinds(graph)
        return [
            {name: _cell(value, kinds.get(name)) for name, value in row.items() if not _is_missing(value)}
            for row in request.to_dict("records")
        ]
    if isinstance(request, Mapping) and _holds_columns(request, graph):
        return [dict(zip(request, row, strict=True)) for row in zip(*_unwrapped(request).values(), strict=True)]
    return _unwrapped(request)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _unwrapped(value.tolist())
    if type(value) is dict:
        return {name: _unwrapped(each) for name, each in value.items()}
    return [_unwrapped(each) for each in value] if type(value) is list else value


def _holds_columns(request: Mapping[str, Any], graph: Any) -> bool:
    """`instances` arrive as an array for each key, as one input's lists do. The state's types tell them apart."""
    if not (request and all(isinstance(value, np.ndarray) and value.ndim for value in request.values())):
        return False
    kinds = _kinds(graph)
    return len({len(value) for value in request.values()}) == 1 and any(
        _is_column(value.tolist(), kinds.get(name)) for name, value in request.items()
    )


def _is_column(values: list[Any], kind: Mapping[str, Any] | None) -> bool:
    if not (kind and values and kind.get("type")):
        return False
    if kind["type"] != "array":
        return True
    # One more level of lists than the type has. A message may be a pair of a role and a text.
    is_pair = isinstance(values[0], list) and len(values[0]) == 2 and "type" not in kind.get("items", {})
    if is_pair and isinstance(values[0][0], str):
        return False
    return isinstance(values[0], list) and _is_column(values[0], {"type": "object"} | kind.get("items", {}))


@lru_cache(maxsize=8)
def _kinds(graph: Any) -> dict[str, Mapping[str, Any]]:
    """The JSON schema of each input, leaving aside that it may be null."""
    fields = {}
    for name, hint in _hints(graph).items():
        with suppress(PydanticUserError):  # A state may hold types that have no schema.
            fields[name] = TypeAdapter(hint).json_schema()
    options = {name: [o for o in f.get("anyOf", [f]) if o.get("type") != "null"] for name, f in fields.items()}
    return {name: {"type": "object"} if "$ref" in o[0] else o[0] for name, o in options.items() if len(o) == 1}


def _hints(graph: Any) -> dict[str, Any]:
    schema = getattr(getattr(graph, "builder", None), "input_schema", None)
    with suppress(NameError, TypeError):
        return get_type_hints(schema)
    return {}


def _is_missing(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _cell(value: Any, kind: Mapping[str, Any] | None) -> Any:
    """A column with a gap has floats for whole numbers, and a CSV column of digits has numbers for text."""
    wanted = (kind or {}).get("type")
    if wanted in ("integer", "string") and isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if wanted == "string" and isinstance(value, int | float) else _unwrapped(value)
