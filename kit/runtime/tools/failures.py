"""How a tool call fails: as a value that a model can read."""

from typing import Any

from kit.redaction import redact

# By name, so that httpx, requests, urllib and the providers' clients count without being imported.
_LOST_CONTACT = {
    "APIConnectionError",
    "ConnectionError",
    "ChunkedEncodingError",
    "IncompleteRead",
    "Timeout",
    "TimeoutError",
    "TimeoutExpired",
    "TransportError",
    "URLError",
}


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong, and whether the same call may work later."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class Failure(dict[str, Any]):
    """What a failed call returns: `error` (its kind), `message` and `retryable`. It is false in an `if`."""

    def __bool__(self) -> bool:
        return False


def failure(error: str, message: str, *, retryable: bool = False) -> Failure:
    return Failure(error=error, message=redact(message)[:2000], retryable=retryable)


def lost_contact(error: BaseException) -> bool:
    """Whether the error leaves open what happened at the other end."""
    gateway_gave_up = _status(error) in (502, 504)
    return gateway_gave_up or any(kind.__name__ in _LOST_CONTACT for kind in type(error).__mro__)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def failure_from(error: BaseException) -> Failure:
    if isinstance(error, ToolError):
        return failure("failed", str(error), retryable=error.retryable)
    kind = "timeout" if isinstance(error, TimeoutError) else "failed"
    retryable = lost_contact(error) or _status(error) in (408, 429, 503)
    return failure(kind, f"{type(error).__name__}: {error}", retryable=retryable)
