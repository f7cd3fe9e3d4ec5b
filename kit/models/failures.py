"""Whose fault an error is, which decides whether a row is retried, scored as a failure, or stops the run."""

import socket
from collections.abc import Iterator
from typing import Literal

from dspy.utils import exceptions as dspy_errors
from langchain_core import exceptions as langchain_errors

from kit.errors import Halt, KitError

Kind = Literal["outage", "fatal", "row"]


class ModelSetupError(KitError, dspy_errors.LMConfigurationError):
    """A model cannot be used as it was named or set up. DSPy passes it on unwrapped, as one of its own."""


_ROW = (dspy_errors.ContextWindowExceededError, dspy_errors.AdapterParseError, langchain_errors.ContextOverflowError)
_OUTAGE = (
    dspy_errors.LMRateLimitError,
    dspy_errors.LMServerError,
    dspy_errors.LMTimeoutError,
    dspy_errors.LMTransportError,
    dspy_errors.LMLockTimeoutError,
    dspy_errors.LMStreamAssemblyError,
    langchain_errors.ModelRateLimitError,
    langchain_errors.ModelAPIError,
    langchain_errors.ModelConnectionError,
    langchain_errors.ModelTimeoutError,
    langchain_errors.IncompleteStreamError,
)
_FATAL = (
    Halt,
    dspy_errors.LMAuthError,
    dspy_errors.LMBillingError,
    dspy_errors.LMConfigurationError,
    dspy_errors.LMUnsupportedModelError,
    dspy_errors.LMUnsupportedFeatureError,
    langchain_errors.ModelAuthenticationError,
    langchain_errors.ModelPermissionDeniedError,
    langchain_errors.ModelNotFoundError,
)
# httpx and the providers' SDKs are optional, so their errors are known by name.
_BROKEN_CONNECTION = {"ConnectionError", "TimeoutError", "TransportError", "APIConnectionError", "IncompleteRead"}
_NO_MODEL = ("No LM is loaded", "LM must be")

answered: set[str] = set()  # The models that have replied in this process.


def classify(error: BaseException) -> Kind:
    """An "outage" may pass, a "fatal" error will meet every row, and anything else belongs to its "row"."""
    from_model = False
    for link in _chain(error):
        from_model = from_model or isinstance(link, dspy_errors.LMError) or "kit_model" in vars(link)
        if kind := _kind_of(link, from_model):
            return kind
    return "row"


def never_reached(error: BaseException) -> bool:
    """Whether nothing listens at the address of a model that has not answered yet. That is a typo, not an outage."""
    links = list(_chain(error, with_context=True))
    is_new = not any(vars(link).get("kit_model") in answered for link in links)
    return is_new and any(isinstance(link, ConnectionRefusedError | socket.gaierror) for link in links)


def blame(error: BaseException, model: str) -> None:
    """Note that a model call raised this, so that it is not taken for a node's own timeout or 404."""
    vars(error).setdefault("kit_model", model)


def _chain(error: BaseException, with_context: bool = False) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else []
            pending += filter(None, [link.__cause__ or (link.__context__ if with_context else None)])


def _kind_of(error: BaseException, from_model: bool) -> Kind | None:
    if isinstance(error, _ROW):
        return "row"
    if isinstance(error, _FATAL) or (isinstance(error, ValueError) and str(error).startswith(_NO_MODEL)):
        return "fatal"
    if isinstance(error, _OUTAGE):
        return "outage"
    if not from_model and type(error).__module__.partition(".")[0] not in ("openai", "anthropic"):
        return None
    status = getattr(error, "status_code", None) or getattr(error, "status", None)
    if status in (401, 402, 403, 404) or isinstance(error, ImportError):
        return "fatal"
    if status in (408, 429) or (isinstance(status, int) and status >= 500):
        return "outage"
    if type(error).__name__ == "JSONDecodeError":  # the body was cut off before the reply's text was reached
        return "outage"
    return "outage" if _BROKEN_CONNECTION.intersection(kind.__name__ for kind in type(error).__mro__) else None
