"""Telling apart the calls of one node that ask for the same thing, by what holds or else what calls each."""

import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import dspy
from langchain_core.callbacks import BaseCallbackHandler

MAX_OBJECTS = 3000
MAX_ITEMS = 200
_PLAIN = (str, bytes, int, float, type(None), dspy.Predict, dspy.BaseLM, dspy.Example)
_LIBRARIES = ("dspy", "deepagents", "langsmith", "mlflow", "opentelemetry", "pydantic", "numpy", "tenacity", "kit")
_MIDDLEWARE = ("wrap_model_call", "wrap_tool_call")  # They come and go, and have two names each.

Named = Iterable[tuple[str, Any]]

_held: WeakKeyDictionary[dspy.Predict, dict[int, str | None]] = WeakKeyDictionary()


def held_by(function: Any, target: Any) -> str | None:
    """The path from a node's function to an object that outlives the call, such as `self.hops[1]`."""
    return _search(_variables(function) if isinstance(function, FunctionType) else [("self", function)], target)


def of_predictor(function: Any, predictor: dspy.Predict, modules: Sequence[dspy.Module]) -> str:
    known = _held.setdefault(predictor, {})
    if id(function) not in known:
        known[id(function)] = held_by(function, predictor)
    return known[id(function)] or called_as(function, modules)


def called_as(function: Any, modules: Sequence[dspy.Module]) -> str:
    """A description of the running predictor: the outermost module around it, then the attributes that lead to it."""
    frames = _user_frames()
    outermost = modules[0]
    start = held_by(function, outermost) if len(modules) > 1 else None
    start = start or _search((pair for frame in frames for pair in _frame_variables(frame, outermost)), outermost)
    start = start or " ".join(dict.fromkeys(map(_calling_line, frames))) or "call"
    # BestOfN and Refine call a copy of the module that they hold.
    return start + "".join(_search(_children(owner), inner) or ".copy" for owner, inner in pairwise(modules))


class Callers(BaseCallbackHandler):
    """The calling code of each LangChain run. A chain's steps run in tasks and threads whose stacks do not show it."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self, running_function: Callable[[], Any]) -> None:
        self._running_function = running_function
        self._nodes: set[UUID] = set()
        self.of_run: dict[UUID | None, tuple[str, ...]] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        tags = run.get("tags") or ()
        parent = run.get("parent_run_id")
        if any(tag.startswith("graph:step:") for tag in tags):
            self._nodes.add(run_id)
            self.of_run[run_id] = self.of_run.get(parent, ())
        else:
            self.of_run[run_id] = self.leading_to(parent, tags)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **run: Any) -> None:
        self.of_run[run_id] = (*self.leading_to(run.get("parent_run_id"), ()), serialized["name"])

    def leading_to(self, parent: UUID | None, tags: Iterable[str]) -> tuple[str, ...]:
        """What leads to the run that the calling code is starting."""
        lines = _calling_lines() or (self._gathered() if parent in self._nodes else [])
        return (*self.of_run.get(parent, ()), *lines, *_steps(tags))

    def _gathered(self) -> list[str]:
        """A task of `asyncio.gather` has no line of the user's, so it goes by the variable that holds its runnable."""
        if not inspect.iscoroutinefunction(function := self._running_function()):
            return []
        frame, outermost = inspect.currentframe(), None
        while frame and not frame.f_globals.get("__name__", "").startswith("asyncio."):
            frame, outermost = frame.f_back, frame
        runnable = outermost.f_locals.get("self") if frame and outermost else None
        return [name] if runnable is not None and (name := held_by(function, runnable)) else []


def of_chat_call(callers: Callers | None, callbacks: Any, metadata: Mapping[str, Any]) -> str:
    """The agent's name, then the tools and the lines of the user's code that lead to the call."""
    callers = callers or Callers(lambda: None)
    leading = callers.leading_to(getattr(callbacks, "parent_run_id", None), getattr(callbacks, "tags", ()))
    parts = (metadata.get("lc_agent_name"), *leading)
    return " ".join(dict.fromkeys(filter(None, parts))) or "call"


def _steps(tags: Iterable[str]) -> list[str]:
    """A run's place in a chain, which tells apart two calls that one line makes."""
    return [f"#{match[1]}" for tag in tags if (match := re.fullmatch(r"(?:map:key|seq:step):(?!1$)(.+)", tag))]


def _calling_lines() -> list[str]:
    frames = _user_frames(until=("asyncio.", "kit.bridge.tuned", "kit.evaluation.graph_run"))
    return [_calling_line(frame) for frame in frames if not frame.f_code.co_name.endswith(_MIDDLEWARE)]


def _search(roots: Named, target: Any) -> str | None:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        path, value = queue.popleft()
        if value is target:
            return path
        if id(value) not in seen and not issubclass(type(value), _PLAIN):
            seen[id(value)] = value
            queue.extend((path + step, child) for step, child in _children(value))
    return None


def _children(value: Any) -> Named:
    kind = type(value)
    if issubclass(kind, dict):
        items = islice(dict.copy(value).items(), MAX_ITEMS) if len(value) <= MAX_OBJECTS else ()
        return [(f"[{key!r}]", item) for key, item in items if isinstance(key, str | int | tuple | Enum)]
    if issubclass(kind, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value[:MAX_ITEMS])]
    if kind is MethodType:
        return [("", value.__self__), ("", value.__func__)]
    if kind is functools.partial:
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if kind is FunctionType:
        return [] if _in_library(value.__module__) else [(f".{name}", item) for name, item in _variables(value)]
    module = value.__module__ if issubclass(kind, type) else kind.__module__
    if kind is ModuleType or (_in_library(module) and not issubclass(kind, dspy.Module) and module != "types"):
        return []
    attributes = dict(getattr(value, "__dict__", None) or {})
    return [(f".{name}", item) for name, item in attributes.items() if name != "history" and name[:2] != "__"]


def _in_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package.startswith(("langchain", "langgraph")) or package in sys.stdlib_module_names


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    yield "defaults", function.__defaults__
    yield from _globals(function.__code__, function.__globals__)


def _globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    names = _names_in(code)
    for name in names:
        value = namespace.get(name)
        if type(value) is ModuleType and not _in_library(value.__name__):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)
        else:
            yield name, value


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    nested = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *nested)))


def _user_frames(until: tuple[str, ...] = ("langgraph.", "asyncio.")) -> list[FrameType]:
    """The user's own frames between LangGraph and the predictor, outermost first."""
    frames = []
    frame = inspect.currentframe()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(until):
        # Comprehensions have frames of their own only before Python 3.12.
        if not _in_library(module) and not frame.f_code.co_name.endswith("comp>"):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _frame_variables(frame: FrameType, target: Any) -> Iterator[tuple[str, Any]]:
    yield from _globals(frame.f_code, frame.f_globals)
    # A local that holds the predictor directly, such as a loop variable, says nothing about which one it is.
    for name, value in list(frame.f_locals.items()):
        if value is not target or name in frame.f_code.co_freevars:
            yield name, value


def _calling_line(frame: FrameType) -> str:
    """The function and the rank of the calling line among its lines of code, which comments do not move."""
    return _ranked(frame.f_code, frame.f_lineno)


@functools.lru_cache(maxsize=1024)
def _ranked(code: CodeType, number: int) -> str:
    return f"{code.co_name}+{len({line for _, _, line in code.co_lines() if line and line < number})}"
