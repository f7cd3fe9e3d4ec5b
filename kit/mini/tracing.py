"""Mini tracing, after MLflow.

A span is one timed call. A context variable holds the open span, so a new one finds its parent without being told.
Automatic instrumentation is nothing more than replacing a library's methods with ones that open a span.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kit.mini.graph import START, CompiledGraph
from kit.mini.modules import LM, Module

MASK = "[REDACTED]"
_SECRET_NAME = r"(?:api[_-]?key|password|secret|access[_-]?token|authorization)"
_SECRET_FIELD = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    rf"""\bsk-[\w-]{{16,}} | \bBearer\s+[\w.~+/=-]{{8,}}
    | (?P<name>{_SECRET_NAME}["']?\s*[:=]\s*) (?:"[^"]*" | '[^']*' | (?:Bearer\s+|Basic\s+)?[^\s,;]+)""",
    re.IGNORECASE | re.VERBOSE,
)


def redact(value: Any) -> Any:
    """A copy in plain data, without keys and passwords. Being a copy, it also keeps what the value was at the time."""
    if isinstance(value, Mapping):
        return {redact(key): MASK if _SECRET_FIELD.search(str(key)) else redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    return _SECRET_TEXT.sub(rf"\g<name>{MASK}", str(value))


class Totals(NamedTuple):
    calls: int
    input_tokens: int
    output_tokens: int
    dollars: float
    model_seconds: float


@dataclass
class Span:
    name: str
    kind: str
    inputs: Any = None
    outputs: Any = None
    error: str | None = None
    seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0
    children: list[Span] = field(default_factory=list)

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()

    def totals(self) -> Totals:
        """Of the model calls at or under this span. Only they hold usage, so nothing is counted twice."""
        calls = [span for span in self.walk() if span.kind == "CHAT_MODEL"]
        figures = ("input_tokens", "output_tokens", "dollars", "seconds")
        return Totals(len(calls), *(sum(getattr(call, name) for call in calls) for name in figures))

    def render(self, indent: str = "") -> str:
        totals = self.totals()
        cost = f", {totals.input_tokens + totals.output_tokens} tokens, ${totals.dollars:.6f}" if totals.calls else ""
        line = f"{indent}{self.name} [{self.kind}] {self.seconds * 1000:.1f} ms{cost} {self.error or ''}".rstrip()
        return "\n".join([line, *(child.render(indent + "  ") for child in self.children)])


class Tracer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.traces: list[Span] = []
        self._clock = clock
        self._open: ContextVar[Span | None] = ContextVar("mini_span", default=None)

    @contextmanager
    def span(self, name: str, kind: str = "CHAIN", inputs: Any = None) -> Iterator[Span]:
        span, parent = Span(name, kind, redact(inputs)), self._open.get()
        (parent.children if parent else self.traces).append(span)
        token, started = self._open.set(span), self._clock()
        try:
            yield span
        except Exception as error:  # A graph's pause is no Exception, and no error.
            span.error = redact(f"{type(error).__name__}: {error}")
            raise
        finally:
            span.seconds, span.outputs = self._clock() - started, redact(span.outputs)
            self._open.reset(token)

    def trace(self, function: Callable[..., Any], name: str = "", kind: str = "CHAIN") -> Callable[..., Any]:
        """`function`, with a span for each call. Also a decorator."""

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with self.span(name or function.__name__, kind, {"args": args, **kwargs} if args else kwargs) as span:
                span.outputs = result = function(*args, **kwargs)
                return result

        return traced

    @contextmanager
    def autolog(self) -> Iterator[None]:
        """Trace every mini graph, node, module and model call in the block, with no change to their code."""

        def graph(call: Callable, owner: CompiledGraph, *args: Any, **kwargs: Any) -> Any:
            return self.trace(call, "Graph")(*args, **kwargs)

        def node(call: Callable, owner: CompiledGraph, name: str, state: Any) -> Any:
            return call(name, state) if name == START else self.trace(functools.partial(call, name), name)(state)

        def module(call: Callable, owner: Module, /, **inputs: Any) -> Any:
            return self.trace(call, type(owner).__name__, "MODULE")(**inputs)

        def model(call: Callable, owner: LM, messages: Any, **options: Any) -> Any:
            with self.span(owner.name, "CHAT_MODEL", {"messages": messages, **options}) as span:
                reply = call(messages, **options)
                span.outputs, span.input_tokens, span.output_tokens = reply
                span.dollars = owner.dollars(reply)
                return reply

        with ExitStack() as patches:
            patches.enter_context(_patched(CompiledGraph, "invoke", graph))
            patches.enter_context(_patched(CompiledGraph, "run_node", node))
            patches.enter_context(_patched(Module, "__call__", module))
            patches.enter_context(_patched(LM, "__call__", model))
            yield


@contextmanager
def _patched(owner: type, method: str, around: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, method)
    setattr(owner, method, lambda self, /, *args, **kwargs: around(original.__get__(self), self, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, method, original)
