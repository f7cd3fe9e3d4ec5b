"""Any value as JSON would hold it, and a digest of that."""

import hashlib
import json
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
