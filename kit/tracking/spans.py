"""Spans and traces while they are being recorded: plain records, far cheaper than OpenTelemetry's."""

import dataclasses
import itertools
import json
import random
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow.entities import LiveSpan, TraceInfo

    from kit.tracking.runs import Run

INPUTS = "mlflow.spanInputs"
OUTPUTS = "mlflow.spanOutputs"
TOKENS = "mlflow.chat.tokenUsage"
COST = "mlflow.llm.cost"
MODEL = "mlflow.llm.model"
PROVIDER = "mlflow.llm.provider"
MESSAGE_FORMAT = "mlflow.message.format"

_order = itertools.count()


class Trace:
    def __init__(self, number: int, info: "TraceInfo", uri: str) -> None:
        self.number = number
        self.info = info
        self.uri = uri
        self.spans: dict[int, Span] = {}
        self.lock = threading.Lock()
        self.open_spans = 0
        self.state_size = 0
        self.keep = True
        self.is_row = False
        self.run: Run | None = None
        self.continues_another_process = False


class Span:
    """Attribute values are JSON text, as MLflow stores them, taken at once because graph state mutates."""

    __slots__ = (
        *("attributes", "end", "error", "events", "id", "kind", "live", "name", "order"),
        *("parent", "parent_id", "start", "trace"),
    )

    def __init__(self, trace: Trace, parent: "Span | None", name: str, kind: str) -> None:
        self.trace = trace
        self.parent = parent
        self.id: int = random_id(8)
        self.parent_id = parent.id if parent else None
        self.order = next(_order)
        self.name = name
        self.kind = kind
        self.start = time.time_ns()
        self.end: int | None = None
        self.error: str | None = None
        self.attributes: dict[str, str] = {}
        self.events: list[dict[str, Any]] = []
        self.live: LiveSpan | None = None

    def set(self, key: str, value: Any) -> None:
        self.attributes[key] = to_json(value)

    def fail(self, error: BaseException | str) -> None:
        if isinstance(error, str):
            self.error = error
            return
        self.error = f"{type(error).__name__}: {error}"
        details = {
            "exception.type": type(error).__name__,
            "exception.message": str(error),
            "exception.stacktrace": "".join(traceback.format_exception(error)),
        }
        self.events.append({"name": "exception", "time_unix_nano": time.time_ns(), "attributes": details})

    def lineage(self) -> "Iterator[Span]":
        span: Span | None = self
        while span:
            yield span
            span = span.parent


def to_json(value: Any) -> str:
    try:
        return _encode(value)
    except Exception:  # A cycle, a tuple as a key, or a mapping that another thread is changing.
        return _encode(_describe(value))


def storable(text: str) -> str:
    """Without the lone surrogates that a cut-off emoji leaves, which no store accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, type):
        return repr(value)
    if hasattr(type(value), "toDict"):
        return dict(value.items(include_dspy=True))
    if hasattr(type(value), "model_dump"):
        return value.model_dump(warnings=False)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(type(value), "tolist") else str(value)


def _describe(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


_encode = json.JSONEncoder(ensure_ascii=False, default=_plain).encode

# A generator of its own: seeding `random` must not repeat ids, and a system call for each would give up the GIL.
_ids = random.Random()


def random_id(size: int) -> int:
    return _ids.getrandbits(8 * size) or 1


def indexed_id() -> int:
    """A random 128-bit id whose first 16 bits follow the clock.

    Ids made together then lie together in the store's indexes, so a batch rewrites a few pages and not one an id.
    """
    return (int(time.time()) % 2**16) << 112 | random_id(14)


def reseed_ids() -> None:
    _ids.seed()
