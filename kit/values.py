"""Any value as plain data or as a digest, and any function's signature."""

import annotationlib
import hashlib
import inspect
import json
from collections.abc import Callable
from typing import Any, Literal


def plain(value: Any, *, not_finite: Literal["strings", "null"] = "strings") -> Any:
    from pydantic_core import to_jsonable_python  # Not at the top, for the sake of `kit --help`.

    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode=not_finite, fallback=_unknown)


def digest(value: Any, length: int = 16) -> str:
    """The same in every process, whatever the order of a mapping's keys."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:length]


def _unknown(value: Any) -> Any:
    if hasattr(type(value), "toDict"):  # DSPy's Example and Prediction.
        return dict(value.items())
    return value.tolist() if hasattr(type(value), "tolist") else str(value)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Also where an annotation names something that is imported only for type checkers."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
