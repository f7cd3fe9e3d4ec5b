"""Demos for a chat model: reading one from a call's messages, and writing a tuning into them.

A demo is `{"request", "steps", "reply"}`. Its steps are an agent's earlier turns, each tool call with its result.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from kit.bridge.tuning import Demo, Tuning

TUNED = "kit-tuned"  # The id of a tuned prompt's first message, so that a model inside another does not tune it again.
MARK = "[Example]"
_ABOUT_TURNS = (
    f"Exchanges that begin with {MARK} are worked examples from other conversations, and no part of this one."
)
_ABOUT_TEXT = "Worked examples from other conversations, which are no part of this one:"
# Providers refuse a call with no result after it, and some a user's turn straight after a result.
NO_RESULT, NO_MORE = "(left out of this example)", "(The example ends here.)"


def split(messages: Sequence[BaseMessage]) -> tuple[Sequence[BaseMessage], list[dict[str, Any]]]:
    """The prompt up to the user's last turn, and the steps since."""
    last = max((index for index, message in enumerate(messages) if message.type == "human"), default=-1)
    later = messages[last + 1 :]
    results = {message.tool_call_id: str(message.text) for message in later if isinstance(message, ToolMessage)}
    steps = [_turn(message, results) for message in later if isinstance(message, AIMessage)]
    return [*messages[: last + 1], *(message for message in later if message.type == "system")], steps


def reply_of(message: Any, structured: bool) -> Any:
    """Text, the fields of structured output, or a turn with tool calls."""
    if structured:
        with suppress(ValueError):
            return message.tool_calls[0]["args"] if message.tool_calls else json.loads(message.text)
    return _turn(message, {}) if message.tool_calls else str(message.text)


def _turn(message: AIMessage, results: dict[str, str]) -> dict[str, Any]:
    calls = [
        {"name": call["name"], "args": call["args"]} | ({"result": results[key]} if key in results else {})
        for call in message.tool_calls
        for key in [call["id"] or ""]
    ]
    return ({"content": str(message.text)} if message.text else {}) | ({"tool_calls": calls} if calls else {})


class Addition:
    """What a tuning adds to the prompts that offer these tools. `schema` names the structured output, if any."""

    def __init__(self, tuning: Tuning, tools: Collection[str], schema: str | None, with_demos: bool = True) -> None:
        notes = [f"{name}: {note}" for name, note in tuning.tool_notes.items() if name in tools]
        self.guidance = _joined(tuning.instructions, notes and "\n".join(["Notes on the tools:", *notes]))
        examples = [(demo["request"], turns_of(demo, tools, schema)) for demo in tuning.demos or () if with_demos]
        self.examples = [(request, turns) for request, turns in examples if turns]
        self._turns = [message for number, each in enumerate(self.examples) for message in _as_turns(number, *each)]
        self._before_turns = _joined(self.guidance, self.examples and _ABOUT_TURNS)
        self._system: tuple[Any, Any] = None, None  # The author's latest, and what it became.
        written = (_as_text(*example) for example in self.examples)
        self.text = _joined(self.guidance, self.examples and _ABOUT_TEXT, *written)

    def added_to(self, messages: Sequence[BaseMessage], system_varies: bool) -> list[BaseMessage]:
        """The author's messages stay whole and in order. What never changes goes first, for providers' caches."""
        if not self.text:
            return list(messages)
        start = 0
        while start < len(messages) and messages[start].type == "system":
            start += 1
        system, rest = messages[:start], messages[start:]
        as_turns = bool(rest) and rest[0].type == "human" and not (system and system_varies)
        if not as_turns and (system or rest[0].type == "human"):
            return [_extended(messages[0], before=self.text), *messages[1:]]
        if not as_turns:
            return [SystemMessage(self.text, id=TUNED), *messages]
        if system:
            own, extended = self._system
            if own != (parts := (system[-1].content, system[-1].name, system[-1].additional_kwargs)):
                _, extended = self._system = deepcopy(parts), _extended(system[-1], after=self._before_turns)
            return [*system[:-1], extended, *self._turns, *rest]
        first, *others = *self._turns, *rest  # The author sent no system message, and some models take none.
        return [_extended(first, before=self._before_turns), *others]


def turns_of(demo: Demo, tools: Collection[str], schema: str | None) -> list[dict[str, Any]]:
    """The model's turns in a demo; none if it calls a tool that is not offered."""
    reply: Any = demo["reply"]
    if isinstance(reply, str):
        last: dict[str, Any] = {"content": reply}
    elif schema and tools:
        last = {"tool_calls": [{"name": next(iter(tools)), "args": reply}]}
    elif schema:
        last = {"content": json.dumps(reply, ensure_ascii=False)}
    else:
        last = reply
    is_offered = all(call["name"] in tools for call in last.get("tool_calls", ()))
    return [*filter(None, demo.get("steps") or ()), last] if is_offered else []


def _as_turns(number: int, request: Any, turns: list[dict[str, Any]]) -> Iterator[BaseMessage]:
    yield _extended(HumanMessage(request), before=MARK, id=None, gap="\n")
    for step, turn in enumerate(turns):
        calls = turn.get("tool_calls", [])
        ids = [f"ex{number:03}{step:02}{index:02}" for index in range(len(calls))]  # Mistral wants nine characters.
        made = [{"id": id, "name": call["name"], "args": call["args"]} for id, call in zip(ids, calls, strict=True)]
        yield AIMessage(turn.get("content", ""), tool_calls=made)
        for id, call in zip(ids, calls, strict=True):
            yield ToolMessage(call.get("result") or NO_RESULT, tool_call_id=id, name=call["name"])
    if turns[-1].get("tool_calls"):
        yield AIMessage(NO_MORE)


def _as_text(request: Any, turns: list[dict[str, Any]]) -> str:
    lines = [MARK, f"Input: {HumanMessage(request).text}"]
    for turn in turns:
        lines += [f"Reply: {turn['content']}"] if turn.get("content") else []
        for call in turn.get("tool_calls", ()):
            lines.append(f"Tool call: {call['name']} {json.dumps(call['args'], ensure_ascii=False)}")
            lines += [f"Tool result: {call['result']}"] if "result" in call else []
    return "\n".join(lines)


def _extended(message: Any, before: str = "", after: str = "", id: str | None = TUNED, gap: str = "\n\n") -> Any:
    if isinstance(content := message.content, str):
        content = gap.join(filter(None, (before, content, after)))
    else:
        first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
        content = [*first, *content, *last]
    return message.model_copy(update={"content": content, "id": id})


def _joined(*parts: Any) -> str:
    return "\n\n".join(filter(None, parts))
