"""Any value as JSON would hold it."""

from typing import Any, Literal


def plain(value: Any, *, not_finite: Literal["strings", "null"] = "strings") -> Any:
    from pydantic_core import to_jsonable_python  # Not at the top, for the sake of `kit --help`.

    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode=not_finite, fallback=_unknown)


def _unknown(value: Any) -> Any:
    if hasattr(type(value), "toDict"):  # DSPy's Example and Prediction.
        return dict(value.items())
    return value.tolist() if hasattr(type(value), "tolist") else str(value)
