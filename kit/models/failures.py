"""Whose fault an error is, which decides whether a row is retried, scored as a failure, or stops the run.

Libraries and providers disagree on classes and statuses: an empty balance is a 400, a 402 or a 429. So what the
provider said comes first, then the status, then the class. Classes are known by name, since most are optional.
"""

import re
import socket
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal

import dspy
from dspy import lm15

from kit.errors import Halt, KitError

Kind = Literal["outage", "fatal", "row"]
# "content" is a refusal of what a row holds. "invalid" is a refusal with no known cause, which may meet every row.
Cause = Literal["throttled", "outage", "fatal", "overflow", "content", "invalid", "other"]


class ModelSetupError(KitError, dspy.LMConfigurationError):
    """A model cannot be used as it was named or set up. DSPy passes it on unwrapped, as one of its own."""


_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum model length|(prompt|input) is too long|too many input tokens"
    r"|input token count.*exceeds|exceed context limit|reduce the length of the (messages|prompt)",
    re.IGNORECASE,
)
_CONTENT = re.compile(
    r"request.too.large|moderation|was flagged|content.(filter|policy|management)|invalid_prompt"
    r"|error parsing tool call|tool_use_failed",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(
    r"insufficient.(quota|balance|credit)|billing_(hard_limit|not_active)|\blimit: 0\b", re.IGNORECASE
)
_THROTTLED = re.compile(r"throttl|rate.limit|too many requests|service.?quota|resource.exhausted", re.IGNORECASE)
_SETUP = re.compile(
    r"credit balance|usage limits|api.key.(not valid|invalid|expired)|(invalid|incorrect).(x-)?api.key|ExpiredToken"
    r"|authentication_error|location is not supported|FAILED_PRECONDITION|model identifier is invalid"
    r"|on-demand throughput|not a valid model|model_not_found|model_decommissioned"
    r"|(unsupported|unknown|unrecognized).(parameter|value|request argument)|cannot both be specified"
    r"|does(n't| not) support (tool|thinking|system|the \w+ field|chat)|enable-auto-tool-choice"
    r"|max_(completion_)?tokens\W+(is too large|\d+ > \d+)|invalid schema for",
    re.IGNORECASE,
)
_BY_CLASS: dict[Cause, set[str]] = {
    "overflow": {"ContextWindowExceededError", "ContextOverflowError", "ContextLengthError"},
    "other": {"AdapterParseError", "ModelRefusalError", "OutputParserException"},
    "throttled": {"LMRateLimitError", "ModelRateLimitError"},
    "fatal": {
        *("LMAuthError", "LMBillingError", "LMConfigurationError", "LMUnsupportedModelError"),
        *("LMUnsupportedFeatureError", "ModelAuthenticationError", "ModelPermissionDeniedError", "ModelNotFoundError"),
    },
    "outage": {
        *("LMServerError", "LMTimeoutError", "LMTransportError", "LMLockTimeoutError", "LMStreamAssemblyError"),
        *("ModelAPIError", "ModelConnectionError", "ModelTimeoutError", "IncompleteStreamError"),
    },
}
# These mean something only when a model call raised them, and not a node's own code.
_BY_CLASS_IN_A_CALL: dict[Cause, set[str]] = {
    "throttled": {"RateLimitError"},
    "fatal": {
        *("ImportError", "NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "SSOError"),
        *("TokenRetrievalError", "DefaultCredentialsError", "RefreshError", "AuthError", "BillingError"),
        *("ConfigurationError", "CapabilityError", "UnsupportedModelError"),
    },
    "outage": {
        *("ConnectionError", "TimeoutError", "Timeout", "TransportError", "APIConnectionError", "IncompleteRead"),
        *("HTTPClientError", "IncompleteReadError", "ResponseParserError", "ProtocolError", "ChunkedEncodingError"),
        *("ClientConnectionError", "ClientPayloadError", "JSONDecodeError", "ServerError", "StreamAssemblyError"),
    },
    "invalid": {"LMInvalidRequestError", "InvalidRequestError", "ModelInvalidRequestError", "ParamValidationError"},
}
# A provider's error that has no status arrived inside a 200.
_PROVIDER_ERRORS = {"LMProviderError", "ProviderError", "APIError", "ResponseError", "EventStreamError"}
_NOT_A_REPLY = re.compile(r"No data received|No generations found|No generation chunks")
_BAD_SETTING = re.compile(r"unexpected keyword argument|Could not resolve authentication|location is not supported")
_NO_MODEL = ("No LM is loaded", "LM must be")
_MODEL_PACKAGES = ("openai", "anthropic", "ollama", "google.genai")
_WAIT_IN_TEXT = re.compile(
    r"(?:retryDelay\W+|retry_delay \{\s*seconds: |(?:retry|try again) in )(\d+(?:\.\d+)?)(m?s)?(?!\w)"
)

answered: set[str] = set()  # The models that have replied in this process.


def classify(error: BaseException) -> Kind:
    """An "outage" may pass, a "fatal" error will meet every row, and anything else belongs to its "row"."""
    cause = cause_of(error)
    return "outage" if cause in ("throttled", "outage") else "fatal" if cause == "fatal" else "row"


def cause_of(error: BaseException) -> Cause:
    links = list(_chain(error))
    names = [{kind.__name__ for kind in type(link).__mro__} for link in links]
    if any(isinstance(link, Halt | ModelSetupError) or _lacks_a_model(link) for link in links):
        return "fatal"
    by_class = _first_cause(names, _BY_CLASS)
    start = next((index for index, link in enumerate(links) if _is_from_a_call(link)), None)
    if by_class in ("overflow", "other") or start is None:
        return by_class or "other"
    links, names = links[start:], names[start:]
    by_class = by_class or _first_cause(names, _BY_CLASS_IN_A_CALL)
    status = next(filter(None, map(_status, links)), None)
    text = " ".join(map(_words, links))
    if status or any(_PROVIDER_ERRORS & each for each in names) or any(map(_error_body, links)):
        return _by_words(text, status) or _by_status(status, by_class) or by_class or "outage"
    if _BAD_SETTING.search(text):
        return "fatal"
    return by_class or ("outage" if _NOT_A_REPLY.search(text) or any(map(_is_from_reading, links)) else "other")


def _words(error: Any) -> str:
    """Without the advice and the rate-limit headers that DSPy adds to an error's text."""
    if isinstance(error, lm15.LM15Error | dspy.LMError):
        return f"{error.message.partition('To fix:')[0]} {error.provider_code}"
    return f"{error} {getattr(error, 'code', '')} {getattr(error, 'body', '')}"


def _by_words(text: str, status: int | None) -> Cause | None:
    if status in (401, 402, 404):
        return None
    # What belongs to the row comes first, since such an error may quote the row, and the row may say anything.
    if _CONTENT.search(text) and (status or 0) <= 500:
        return "content"
    if status != 429 and _OVERFLOW.search(text):
        return "overflow"
    if _NO_QUOTA.search(text):
        return "fatal"
    if status in (None, 400) and _SETUP.search(text):
        return "fatal"
    return "throttled" if status in (None, 400) and _THROTTLED.search(text) else None


def _by_status(status: int | None, by_class: Cause | None) -> Cause | None:
    if status is None:
        return None
    if status == 429:
        return "throttled"
    if status in (401, 402, 403, 404, 405, 407, 410, 501):
        return "fatal"
    if status in (408, 409, 424) or status >= 498:
        return "outage"
    return "content" if status == 413 else "fatal" if by_class == "fatal" else "invalid"


def error_inside(response: lm15.Response, from_a_server: bool = False) -> Any:
    """What went wrong, if a server answered 200 and still gave no reply."""
    body: Any = response.provider_data or {}
    choice = (body.get("choices") or [{}])[0]
    if error := body.get("error") or choice.get("error"):
        return error
    unmapped = [note.get("type") for note in body.get("_lm15_unmapped", ()) if "finish_reason" in note.get("path", "")]
    if "error" in (response.finish_reason, choice.get("finish_reason"), *unmapped) or body.get("status") == "failed":
        return 'The reply ended with the finish reason "error".'
    is_blank = from_a_server and not body and response.text == "" and response.usage.output_tokens is None
    return "The response holds no reply." if is_blank or body.get("choices") == [] else None


def retry_after(error: BaseException) -> float | None:
    """The seconds that the provider asked to be left alone for."""
    for link in _chain(error):
        if isinstance(seconds := getattr(link, "retry_after", None), int | float):
            return max(0.0, seconds)
        response = getattr(link, "response", None)
        headers = _aws_metadata(link).get("HTTPHeaders") or getattr(response, "headers", None) or {}
        with suppress(TypeError, ValueError):
            return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
        with suppress(TypeError, ValueError):
            return max(0.0, float(headers.get("retry-after", "")))
        with suppress(TypeError, ValueError):
            return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    if said := _WAIT_IN_TEXT.search(" ".join(map(str, _chain(error)))):
        return float(said[1]) / (1000 if said[2] == "ms" else 1)
    return None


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


def _first_cause(names: list[set[str]], table: dict[Cause, set[str]]) -> Cause | None:
    return next((cause for each in names for cause, known in table.items() if known & each), None)


def _lacks_a_model(error: BaseException) -> bool:
    return isinstance(error, ValueError) and str(error).startswith(_NO_MODEL)


def _is_from_a_call(error: BaseException) -> bool:
    return (
        isinstance(error, dspy.LMError)
        or "kit_model" in vars(error)
        or any(
            f"{kind.__module__}.".startswith(tuple(f"{p}." for p in _MODEL_PACKAGES)) for kind in type(error).__mro__
        )
        or str(getattr(error, "operation_name", "")).startswith(("Converse", "InvokeModel"))
    )


def _is_from_reading(error: BaseException) -> bool:
    """Whether ChatOpenAI found no reply in a 200. It says so with a ValueError, KeyError, TypeError or worse."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_code.co_name == "_create_chat_result"


def _aws_metadata(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}


def _error_body(error: BaseException) -> Mapping[str, Any]:
    """ChatOpenAI raises the error in a 200 as a `ValueError` of it."""
    return error.args[0] if type(error) is ValueError and error.args and isinstance(error.args[0], dict) else {}


def _status(error: BaseException) -> int | None:
    found = [getattr(error, name, None) for name in ("status_code", "status", "code", "provider_code")]
    found += [getattr(getattr(error, "response", None), "status_code", None), _error_body(error).get("code")]
    found.append(_aws_metadata(error).get("HTTPStatusCode"))
    numbers = (
        int(value) for value in found if isinstance(value, int) or (isinstance(value, str) and value.isdecimal())
    )
    return next((number for number in numbers if 400 <= number < 600), None)
