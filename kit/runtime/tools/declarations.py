"""Which tools may run in a row of an evaluation, a compile or a replay, and what answers for the others."""

import asyncio
import copy
import difflib
import inspect
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, NoReturn

from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode

from kit.context import RunningRow, ToolCall
from kit.errors import Halt, KitError
from kit.private.dspy.tool_calls import is_ending, offered_tools
from kit.private.langgraph.graphs import walk_nodes
from kit.runtime.loop import is_running, users_loop, wait_for_users
from kit.runtime.tools.running import is_async, running_call
from kit.values import signature_of


class UndeclaredTools(KitError):
    """A tool was about to run. `tools` are all those known to need a declaration, starting with that one."""

    def __init__(self, message: str, tools: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.tools = list(tools)


def check_declarations(real_tools: Any, stand_ins: Any) -> None:
    if isinstance(real_tools, str):
        raise KitError(f"real_tools takes a list of names. Write real_tools={real_tools.replace(',', ' ').split()!r}.")
    if not isinstance(real_tools, Collection) or not all(isinstance(name, str) for name in real_tools):
        raise KitError('real_tools takes a list of the names of tools, as in real_tools=["search"].')
    if not isinstance(stand_ins, Mapping) or not all(isinstance(name, str) for name in stand_ins):
        raise KitError('stand_ins maps a tool\'s name to a value or a function, as in stand_ins={"refund": "Done."}.')
    if both := [name for name in real_tools if name in stand_ins]:
        raise KitError(f"The tool {both[0]} is in both real_tools and stand_ins. Take it out of one.")


def note_call(row: RunningRow, name: str, args: Any) -> None:
    if running_call().name != name:  # Otherwise it is one call, on its way through a wrapper.
        row.tool_calls.append(ToolCall(name, args))


def stand_in_for(row: RunningRow, name: str, parameters: Collection[str]) -> StandIn | None:
    if name not in row.stand_ins or running_call().name == name:  # A stand-in may call the tool that it stands for.
        return None
    return StandIn(row, name, row.stand_ins[name], parameters)


def require_declared(row: RunningRow, name: str, *, harmless: bool = False) -> None:
    """Stop the run unless the tool may really run."""
    if name in row.real_tools or name in row.stand_ins:
        return
    if not (harmless or row.allow_effects):
        _halt(row, _undeclared(row, name))
    # A stand-in that misses its tool by a letter would let the real one run.
    if (near := _near(name, row.stand_ins)) and (wrong := [each for each in near if each not in _known_tools(row)]):
        mend = f"Correct the name or, if {name} is another tool, add it to real_tools."
        _halt(row, KitError(f"stand_ins names {wrong[0]!r}, but the tool that was about to run is {name!r}. {mend}"))


@dataclass
class StandIn:
    """A value, or a function of the tool's arguments. Those that the model does not give come only if it names them."""

    row: RunningRow
    name: str
    answer: Any
    parameters: Collection[str]

    def run(self, args: Mapping[str, Any], injected: Mapping[str, Any]) -> Any:
        result = self._start(args, injected)
        if not inspect.iscoroutine(result):
            return result
        if not is_running(users_loop()):
            return wait_for_users(result)
        with ThreadPoolExecutor(1) as thread:  # A caller that blocks the shared loop cannot wait for it.
            return thread.submit(copy_context().run, asyncio.run, result).result()

    async def arun(self, args: Mapping[str, Any], injected: Mapping[str, Any]) -> Any:
        may_block = callable(self.answer) and not is_async(self.answer)
        result = await asyncio.to_thread(self._start, args, injected) if may_block else self._start(args, injected)
        return await result if inspect.isawaitable(result) else result

    def as_function(self, injected: Collection[str]) -> Callable[..., Any]:
        def call(**values: Any) -> Any:
            args = {name: value for name, value in values.items() if name not in injected}
            return self._start(args, {name: values[name] for name in injected})

        return call

    def _start(self, args: Mapping[str, Any], injected: Mapping[str, Any]) -> Any:
        if isinstance(self.answer, BaseTool) and not callable(self.answer):
            _halt(self.row, KitError(f"The stand-in for {self.name} is a tool. Give a value or a plain function."))
        if not callable(self.answer):
            return copy.deepcopy(self.answer)  # A node may change it.
        signature = signature_of(self.answer)
        named = {name: value for name, value in injected.items() if name in signature.parameters} | dict(args)
        if _takes(signature, **named):
            return self.answer(**named)
        if len(args) == 1 == len(self.parameters) and _takes(signature, None):
            return self.answer(*args.values())
        if not _takes(signature, **dict.fromkeys(self.parameters) | {n: None for n in named if n in injected}):
            wanted = ", ".join(self.parameters) or "no arguments"
            _halt(self.row, KitError(f"The stand-in for {self.name} takes {signature}. It must take: {wanted}."))
        return self.answer(**named)  # The model's mistake, which fails here as it would in the tool.


def _takes(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _halt(row: RunningRow, error: KitError) -> NoReturn:
    halt = Halt(error)
    row.halt = row.halt or halt
    raise halt


def _near(name: str, names: Iterable[str]) -> list[str]:
    return [each for each in names if difflib.SequenceMatcher(None, name.lower(), each.lower()).ratio() >= 0.8]


def _known_tools(row: RunningRow) -> dict[str, Any]:
    """By name, each tool that a model was offered or that a tool node holds, or None where only its name is known."""
    known: dict[str, Any] = dict.fromkeys(sorted(row.offered_tools))
    known |= {tool.name: tool.func for tool in offered_tools() if not is_ending(tool)}
    for _, node in walk_nodes(row.graph) if hasattr(row.graph, "nodes") else ():
        held = getattr(node.bound, "runnable", node.bound)  # `with_fallbacks` wraps it.
        if isinstance(held, ToolNode):
            known |= held.tools_by_name
    return known


def _declares_itself(tool: Any) -> bool:
    spec = getattr(tool, "spec", None)
    return hasattr(spec, "once") and (not spec.once or spec.stand_in is not None)  # type: ignore[union-attr]


def _undeclared(row: RunningRow, name: str) -> UndeclaredTools:
    known, declared = _known_tools(row), [*row.real_tools, *row.stand_ins]
    names = [name, *(each for each in known if each not in (name, *declared) and not _declares_itself(known[each]))]
    real, stand_ins = [*row.real_tools, *names], dict.fromkeys(names, "Done.")
    strays = [each for each in declared if each not in known]
    misspelt = [f"You declared {near!r}. Did you mean {each!r}?" for each in names for near in _near(each, strays)]
    lines = [
        f"The tool {name} was about to run, and was stopped. An evaluation, a compile or a replay may call a tool "
        "many times, so it runs only those that you declare.",
        f"Not declared: {', '.join(names)}.",
        *misspelt,
        "Put each either among the tools that may really run:",
        f"    real_tools={real!r}    --real-tools {shlex.quote(','.join(real))}",
        "or among those that a value or a function answers for:",
        f"    stand_ins={stand_ins!r}    {' '.join(f'--stand-ins {shlex.quote(each)}=Done.' for each in names)}",
        "To let every tool run: allow_effects=True    --allow-effects",
    ]
    return UndeclaredTools("\n".join(lines), names)
