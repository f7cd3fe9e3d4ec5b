"""What applies to the calling code: its meters, budgets, row and tuning, in one object and one context variable.

DSPy's settings would not do: `dspy.context` freezes them all at entry, and so would hide a `dspy.configure` made inside
a `with Budget()` block. A thread that carries no context variables inherits from the code that started it.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    args: Any


@dataclass(eq=False)
class RunningRow:
    """One attempt at a row of an evaluation, a compile or a replay."""

    key: str = ""  # A digest of its inputs.
    real_tools: Collection[str] = ()
    stand_ins: Mapping[str, Any] = field(default_factory=dict)
    allow_effects: bool = False
    graph: Any = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    on_tool_result: Callable[[str, Any, Any], None] | None = None  # Told of each `kit.tool`'s name, args and result.
    offered_tools: set[str] = field(default_factory=set)
    requests: Counter[str] = field(default_factory=Counter)  # How often it has made each request.
    waited: float = 0.0  # Seconds spent in a queue for a model, which do not count towards its timeout.
    halt: BaseException | None = None  # Raised again when it ends, in case a node swallowed it.
    abandoned: bool = False
    cancels: list[Callable[[], object]] = field(default_factory=list)  # Called if it is abandoned.
    recorder: Any = None


@dataclass(eq=False)
class Supervision:
    """An evaluation, a compile or a replay, whose top level turns a `Halt` into a result."""

    stop: threading.Event = field(default_factory=threading.Event)
    keep_calls: bool = False
    warned: bool = False


@dataclass
class Context:
    meters: tuple[Any, ...] = ()
    budgets: tuple[Any, ...] = ()
    trial: int | None = None  # None where replies are not replayed.
    needs_seconds: bool = False  # Whether a cached reply is of no use without the time that it took.
    lm: Any = None  # The model that answers at every call site.
    lm_yields: bool = False  # Whether that model leaves alone the call sites for which a program names one.
    attempt: Any = None  # What the model calls of one try at a row, or at grading it, have met.
    sending: Any = None  # The request that is being sent.
    node: str | None = None  # What calls are counted under, if not the running node.

    supervision: Supervision | None = None
    cancelled: threading.Event | None = None
    loop: Any = None  # The caller's event loop, under `aevaluate` and `acompile`.
    placement: Any = None  # Where rows run, if not in this process.
    row_gate: Callable[..., Any] | None = None  # Runs each row of a search.

    row: RunningRow | None = None
    sandbox: Any = None  # Stands in for checkpointers and stores.
    binding: Any = None
    batch_position: tuple[int, ...] = ()
    tool: Any = None  # The tool call that the code is inside.
    tracking_run: Any = None

    outer: Context | None = None
    ended: bool = False

    def answering(self, lm: Any) -> Any:
        """The model that takes a call to `lm`."""
        programs = self.binding.with_outer() if self.lm_yields and self.binding else ()
        is_named = any(own.model == lm.model for active in programs for own in active.binding.models.values())
        return lm if is_named else self.lm or lm


# Each is called with tags for the trace that is being recorded.
trace_markers: list[Callable[[dict[str, str]], None]] = []

_tickets = itertools.count()
_NOTHING = Context()
_context: ContextVar[Context | None] = ContextVar("kit_context", default=None)


def current() -> Context:
    if context := _context.get():
        return context
    inherited = vars(threading.current_thread())
    if not (context := inherited.get("kit_job_context")):
        # A thread may outlive the block that started it and go on to unrelated work.
        context = inherited.get("kit_starter_context")
        while context and context.ended:
            context = context.outer
    if context and context.binding:  # Without LangGraph's own variables, nothing says which node a call is in.
        return replace(context, binding=None, outer=context, ended=True)
    return context or _NOTHING


def enter(**changes: Any) -> None:
    outer = current()
    _context.set(replace(outer, outer=outer, ended=False, **changes))


def leave() -> None:
    context = current()
    context.ended = True
    _context.set(context.outer)


@contextmanager
def using(**changes: Any) -> Iterator[Context]:
    previous, outer = _context.get(), current()
    _context.set(context := replace(outer, outer=outer, ended=False, **changes))
    try:
        yield context
    finally:
        context.ended = True
        _context.set(previous)  # Not `reset`: a generator may be closed from another context.


class Reentered:
    """`using`, for a block that a stream enters for every chunk."""

    def __init__(self, **changes: Any) -> None:
        self._changes, self._context = changes, _NOTHING

    def __enter__(self) -> None:
        if self._context.outer is not (outer := current()):
            self._context = replace(outer, outer=outer, ended=False, **self._changes)
        self._token = _context.set(self._context)

    def __exit__(self, *error: object) -> None:
        _context.reset(self._token)


def next_position() -> tuple[int, ...]:
    """Orders the calls of a node: by time, and within a batch by item."""
    return (*current().batch_position, next(_tickets))


def pass_to(thread: threading.Thread) -> None:
    """Put a thread that is about to start under the caller's context, for as long as that lasts."""
    vars(thread)["kit_starter_context"] = current()


def threads_of(row: RunningRow) -> list[threading.Thread]:
    """The pools' threads that are doing a job for this row."""
    jobs = ((thread, vars(thread).get("kit_job_context")) for thread in threading.enumerate())
    return [thread for thread, context in jobs if context and context.row is row]


@contextmanager
def job_of(context: Context) -> Iterator[None]:
    """Run a pool's job under the context of whoever submitted it, not of whoever started the pool's thread."""
    inherited = vars(threading.current_thread())
    inherited["kit_job_context"] = context
    token = _context.set(None)
    try:
        yield
    finally:
        _context.reset(token)
        inherited["kit_job_context"] = None
