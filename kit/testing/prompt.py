"""Reading a DSPy prompt back into its parts, and writing a reply in the format that it asks for."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from pydantic_core import to_jsonable_python

_FIELD = re.compile(r"^\d+\. `(\w+)` \((.*?)\):", re.MULTILINE)
_TAGGED = re.compile(r"^<(\w+)>\n(.*?)\n</\1>$", re.MULTILINE | re.DOTALL)
_HEADED = re.compile(r"^\[\[ ## (\w+) ## \]\]\n(.*?)(?=\n\n\[\[ ## |\Z)", re.MULTILINE | re.DOTALL)
_REMINDER = re.compile(r"(?:^|\n\n)(?:Output format \(replace placeholders\):|Respond with (?:a JSON|the corresp))")
_ITEM = re.compile(r"<item>\n(.*?)\n</item>", re.DOTALL)
_OBSERVATION = re.compile(
    r"(\[\[ ## |<)observation_\d+(?: ## \]\]|>)\n(.*?)(?=\n\n\[\[|\n</obs|\n\nRespond|\Z)", re.DOTALL
)
_OBJECTIVE = "In adhering to this structure, your objective is: "
_TEXT_TYPES = ("str", "Union[str, NoneType]", "Literal[")
_NO_THOUGHT = "Answer directly."


@dataclass(frozen=True)
class _Header:
    instructions: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    style: Literal["xml", "json", "chat"]


@lru_cache(maxsize=256)
def _read_header(system: str) -> _Header:
    if not system.startswith("Your input fields are:"):
        return _Header(system, {}, {}, "json")
    structure, _, objective = system.partition(_OBJECTIVE)
    inputs, _, outputs = structure.partition("\nYour output fields are:")
    is_json = "Outputs will be a JSON object" in outputs
    return _Header(
        textwrap.dedent(objective).strip(),
        dict(_FIELD.findall(inputs)),
        dict(_FIELD.findall(outputs)),
        "json" if is_json else "chat" if "[[ ## completed ## ]]" in outputs else "xml",
    )


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass
class Prompt:
    """What reached a scripted model. Fields declared as lists, numbers or objects are decoded; the rest are text."""

    messages: list[dict[str, Any]]
    temperature: float | None = None
    seed: int | None = None  # differs between trials and rollouts
    tools: Sequence[str] = ()  # the names of those offered natively

    @cached_property
    def _header(self) -> _Header:
        first = self.messages[0]
        return _read_header(_text_of(first) if first["role"] in ("system", "developer") else "")

    @property
    def instructions(self) -> str:
        return self._header.instructions

    @property
    def output_fields(self) -> list[str]:
        """The names in the prompt, where the `reasoning` of `ChainOfThought` goes by `plan`."""
        return list(self._header.outputs)

    @cached_property
    def text(self) -> str:
        return "\n\n".join(map(_text_of, self.messages))

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The input fields. With a `History`, as in `ReAct`, the latest value of each."""
        turns = [message for message in self.messages if message["role"] == "user"]
        turns = turns if "History" in self._header.inputs.values() else turns[-1:]
        return {name: value for turn in turns for name, value in self._fields(turn).items()}

    @property
    def tool_results(self) -> list[str]:
        """What the tools called so far returned, in order."""
        if "trajectory" in self._header.inputs:
            observations = [text for _, text in _OBSERVATION.findall(_text_of(self.messages[-1]))]
            return [text for text in observations if text != "Completed."]
        results = []
        for message in self.messages:
            if message["role"] == "tool":
                results.append(_text_of(message))
            elif message["role"] == "user" and (listed := self._fields(message).get("tool_call_results")):
                results += [str(result["value"]) for result in listed["tool_call_results"]]
        return results

    @cached_property
    def demos(self) -> list[dict[str, Any]]:
        """The earlier exchanges, which are the demos and then any history."""
        return [
            self._fields(question) | self._fields(answer)
            for question, answer in zip(self.messages, self.messages[1:], strict=False)
            if (question["role"], answer["role"]) == ("user", "assistant")
        ]

    def _fields(self, message: Mapping[str, Any]) -> dict[str, Any]:
        header, text = self._header, _text_of(message)
        if message["role"] == "assistant" and header.style == "json":
            with suppress(ValueError, TypeError):
                return dict(json.loads(text))
        pattern = _TAGGED if header.style == "xml" else _HEADED
        types = header.inputs | header.outputs
        found = pattern.findall(_REMINDER.split(text, maxsplit=1)[0])
        return {name: _decode(value, types.get(name, "")) for name, value in found if name != "completed"}

    def render(self, reply: Mapping[str, Any] | str) -> str:
        """The reply as text. Fields that the prompt does not ask for are left out, so one dict can serve many steps."""
        if isinstance(reply, str):
            return reply
        asked = self._header.outputs
        thought = reply.get("reasoning", _NO_THOUGHT)
        given = {"plan": thought, "reasoning": thought, "next_thought": _NO_THOUGHT, **reply} if asked else reply
        if "trajectory" in self._header.inputs and reply.get("tool_calls"):
            given = {**_as_next_step(reply["tool_calls"][0]), **given}
        fields = to_jsonable_python({name: given[name] for name in asked or given if name in given})
        if isinstance(fields.get("tool_calls"), list) and asked.get("tool_calls") == "ToolCalls":
            fields["tool_calls"] = {"tool_calls": fields["tool_calls"]}
        if self._header.style == "json":
            return json.dumps(fields, ensure_ascii=False)
        texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in fields.items() if v is not None}
        if self._header.style == "chat":
            return "".join(f"[[ ## {name} ## ]]\n{text}\n\n" for name, text in texts.items()) + "[[ ## completed ## ]]"
        tags = (f"<{name}>\n{texts[name]}\n</{name}>" if name in texts else f"<{name} />" for name in fields)
        return "\n\n".join(tags) or "No fields were scripted."


def _as_next_step(call: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call for the ReAct of DSPy 3.4, which finishes first and is then asked for its outputs."""
    if call["name"] == "submit":
        return {**call["args"], "next_tool_name": "finish", "next_tool_args": {}}
    return {"next_tool_name": call["name"], "next_tool_args": call.get("args", {})}


def _decode(text: str, annotation: str) -> Any:
    if annotation.startswith(_TEXT_TYPES):
        return text
    if text.startswith("<item>"):
        return [_decode(item, annotation.removeprefix("list[").removesuffix("]")) for item in _ITEM.findall(text)]
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text
