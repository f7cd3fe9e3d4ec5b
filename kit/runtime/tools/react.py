"""Tools in `dspy.ReAct`, which would swallow a pause and, on resuming, call every earlier tool again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dspy
from langgraph.errors import GraphBubbleUp

from kit.errors import KitError
from kit.private.dspy.tool_calls import is_ending
from kit.private.dspy.tools import Escape, Turn, convert_input_schema_to_tool_args
from kit.runtime.tools.attempt import Attempt, current_attempt, pack
from kit.runtime.tools.failures import Failure
from kit.runtime.tools.wrapper import Tool


def describe(function: Any) -> dict[str, Any] | None:
    if not isinstance(function, Tool):
        return None
    schema = function.spec.arguments.schema
    args, _, _ = convert_input_schema_to_tool_args(schema)
    # DSPy takes an argument with no default to be required.
    args = {name: arg if name in schema.get("required", ()) else {"default": None, **arg} for name, arg in args.items()}
    return {"name": function.name, "desc": function.description, "args": args, "arg_types": {}}


@contextmanager
def around_call(turn: Turn) -> Iterator[None]:
    tool, attempt = turn.tools.get(turn.call.name), current_attempt()
    try:
        if tool is not None and isinstance(tool.func, Tool):
            yield from _kit_call(turn, tool)
        elif tool is not None and attempt and not is_ending(tool):
            yield from _other_call(turn, tool, attempt)
        else:
            yield
    except Escape as escape:
        if attempt and isinstance(escape.error, GraphBubbleUp):
            attempt.pause()
        raise escape.error from escape.error.__cause__


def _kit_call(turn: Turn, tool: dspy.Tool) -> Iterator[None]:
    # Without `args`, DSPy leaves validation to the kit, which reports it here as it does everywhere else.
    unchecked = {"args": {}, "arg_types": {}, "has_kwargs": True}
    sync, awaited = (
        tool.model_copy(update={"func": way, **unchecked}) for way in (tool.func.answer, tool.func.aanswer)
    )
    turn.tools = {turn.call.name: _Escaping(sync, awaited, (GraphBubbleUp, KitError))}
    yield
    if turn.outcome and isinstance(turn.outcome[0], Failure):
        turn.outcome = (dict(turn.outcome[0]), True)


def _other_call(turn: Turn, tool: dspy.Tool, attempt: Attempt) -> Iterator[None]:
    key = attempt.name_call(turn.call.name, turn.call.args)
    if entry := attempt.recall(key):
        turn.outcome = (attempt.unpack(entry), entry["is_error"])
        yield
        return
    turn.tools = {turn.call.name: _Escaping(tool, tool, (GraphBubbleUp,))}
    used: list[str] = []
    with attempt.inside(key, used):
        yield
    if turn.outcome:
        packed = pack(attempt.task.saver, turn.outcome[0], used) | {"is_error": turn.outcome[1]}
        attempt.note(key, lambda: packed)


class _Escaping:
    """A tool whose pauses get past ReAct's `except Exception`."""

    def __init__(self, sync: dspy.Tool, awaited: dspy.Tool, errors: tuple[type[Exception], ...]) -> None:
        self._sync, self._awaited, self._errors = sync, awaited, errors

    def __call__(self, /, **given: Any) -> Any:
        try:
            return self._sync(**given)
        except self._errors as error:
            raise Escape(error) from None

    async def acall(self, /, **given: Any) -> Any:
        try:
            return await self._awaited.acall(**given)
        except self._errors as error:
            raise Escape(error) from None
