"""A prompt format for small models: the instruction, `field: value` lines, demos as chat turns, and JSON replies."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin

import dspy
import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from kit.models.hooks import install
from kit.private.dspy.adapters import (
    FIELD_MARKS,
    SchemaAdapter,
    format_field_value,
    read_chunk,
    rewrite_chunk,
    serialize_for_json,
)

_MOST_TOOL_CALLS = 4


class ShortAdapter(SchemaAdapter):
    """For any model whose server can hold it to a JSON schema. A reply that does not parse costs no second call."""

    def __init__(self, callbacks: list[Any] | None = None) -> None:
        install()
        super().__init__(callbacks=callbacks)

    def __call__(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        with _streaming_as_fields():
            return super().__call__(*args, **kwargs)

    async def acall(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        with _streaming_as_fields():
            return await super().acall(*args, **kwargs)

    def format(self, signature: Any, demos: list[dict[str, Any]], inputs: dict[str, Any]) -> Any:
        prompt = super().format(signature, demos, inputs)
        # Tools are the same in every call, so they belong in the prefix that is read once.
        tools = [f"{tool.name}({', '.join(tool.args or ())}): {tool.desc or ''}" for tool in _tools(signature, inputs)]
        if not tools:
            return prompt
        if isinstance(prompt, list):  # DSPy 3.4
            return [{"role": "system", "content": "\n".join([prompt[0]["content"], "Tools:", *tools])}, *prompt[1:]]
        return replace(prompt, system="\n".join([prompt.system or "", "Tools:", *tools]))

    def format_system_message(self, signature: Any) -> str:
        notes = [f"{name}: {note}" for name, field in _shown(signature.fields).items() if (note := _note(name, field))]
        return "\n".join([signature.instructions, *notes])

    def format_user_message_content(
        self, signature: Any, inputs: dict[str, Any], prefix: str = "", suffix: str = "", main_request: bool = False
    ) -> str:
        fields = _shown(signature.input_fields)
        lines = [f"{name}: {_as_text(field, inputs[name])}" for name, field in fields.items() if name in inputs]
        return "\n".join(lines) if signature.input_fields else "Go on."

    def format_assistant_message_content(
        self, signature: Any, outputs: dict[str, Any], missing_field_message: str | None = None
    ) -> str:
        fields = signature.output_fields.items()
        given = {name: _as_written(field, outputs[name]) for name, field in fields if name in outputs}
        return json.dumps(serialize_for_json(given), ensure_ascii=False)

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return dspy.JSONAdapter().parse(signature, completion)

    def reply_schema(self, signature: Any, inputs: dict[str, Any], tool_choice: Any) -> dict[str, Any]:
        schema = json.loads(_output_schema(signature))
        for name, field in signature.output_fields.items():
            if field.annotation is dspy.ToolCalls and (tools := _tools(signature, inputs)):
                schema["properties"][name] = _tool_calls_schema(tools, tool_choice)
        return schema


def _shown(fields: dict[str, FieldInfo]) -> dict[str, FieldInfo]:
    """Without tools, which are listed once, and ReAct's count of turns, which a small model would only recite."""
    tools = [name for name, field in fields.items() if _holds_tools(field)]
    return {name: field for name, field in fields.items() if not tools or name not in (*tools, "turn_budget")}


def _note(name: str, field: FieldInfo) -> str:
    extra: Any = field.json_schema_extra
    note = "" if extra["desc"] == f"${{{name}}}" else extra["desc"]
    if extra["__dspy_field_type"] == "output" and get_origin(field.annotation) is Literal:
        note += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
    return note.strip()


def _as_text(field: FieldInfo, value: Any) -> str:
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(results := getattr(value, "tool_call_results", None), list):
        return "\n".join(f"{result.name} returned {_as_text(field, result.value)}" for result in results)
    return str(format_field_value(field, value))


def _as_written(field: FieldInfo, value: Any) -> Any:
    if isinstance(value, dict) and field.annotation in (dspy.ToolCalls, dspy.ToolCalls | None):
        value = dspy.ToolCalls.model_validate(value)
    if not isinstance(value, dspy.ToolCalls):
        return value
    return {"tool_calls": [{"name": call.name, "args": call.args} for call in value.tool_calls]}


def _holds_tools(field: FieldInfo) -> bool:
    return field.annotation in (dspy.Tool, list[dspy.Tool])


def _tools(signature: Any, inputs: dict[str, Any]) -> list[dspy.Tool]:
    given = [inputs.get(name) or [] for name, field in signature.input_fields.items() if _holds_tools(field)]
    return [tool for tools in given for tool in (tools if isinstance(tools, list) else [tools])]


@lru_cache(maxsize=256)
def _output_schema(signature: Any) -> str:
    fields = signature.output_fields
    types = [str if field.annotation is dspy.Reasoning else field.rebuild_annotation() for field in fields.values()]
    schema = pydantic.TypeAdapter(tuple[*types]).json_schema()  # type: ignore[valid-type]
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return json.dumps(_object(dict(zip(fields, schema.get("prefixItems", []), strict=True))) | definitions)


def _object(properties: dict[str, Any], optional: Any = ()) -> dict[str, Any]:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _tool_calls_schema(tools: list[dspy.Tool], tool_choice: Any) -> dict[str, Any]:
    forced = tool_choice.get("function", tool_choice).get("name") if isinstance(tool_choice, dict) else None
    calls = []
    for tool in [tool for tool in tools if tool.name == forced] or tools:
        arguments = tool.args or {}
        optional = [name for name, argument in arguments.items() if "default" in argument]
        calls.append(_object({"name": {"const": tool.name}, "args": _object(arguments, optional)}))
    # An agent's turn is one step, chosen after seeing the last result; a small model would repeat itself instead.
    is_agent = forced or any(tool.name == "submit" for tool in tools)
    counts = {"minItems": 1, "maxItems": 1} if is_agent else {"maxItems": _MOST_TOOL_CALLS}
    return _object({"tool_calls": {"type": "array", "items": {"anyOf": calls}, **counts}})


def _streaming_as_fields() -> AbstractContextManager[Any]:
    stream = dspy.settings.send_stream
    return nullcontext() if stream is None else dspy.context(send_stream=_FieldStream(stream))


class _FieldStream:
    """Passes a JSON reply on as the tagged fields that DSPy's stream listeners expect of the default adapter."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._json = ""
        self._sent: dict[str, str] = {}
        self._open: str | None = None

    async def send(self, message: Any) -> None:
        if (chunk := read_chunk(message)) is None:
            await self._stream.send(message)
            return
        text, finish_reason = chunk
        self._json += text
        for piece in self._new_pieces(finished=bool(finish_reason)):
            await self._stream.send(rewrite_chunk(message, piece, None))
        if finish_reason:
            self._json, self._sent, self._open = "", {}, None
            await self._stream.send(rewrite_chunk(message, FIELD_MARKS[2], finish_reason))

    def _new_pieces(self, finished: bool) -> list[str]:
        fields: Any = None
        with suppress(ValueError):
            fields = from_json(self._json, allow_partial="trailing-strings")
        pieces = []
        for position, (name, value) in enumerate(fields.items() if isinstance(fields, dict) else (), start=1):
            if name not in self._sent:
                self._sent[name], self._open = "", name
                pieces.append(FIELD_MARKS[0].format(name))
            if name != self._open:
                continue
            whole = finished or position < len(fields)
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if whole else ""
            pieces.append(text[len(self._sent[name]) :])
            self._sent[name] += pieces[-1]
            if whole:
                self._open = None
                pieces.append(FIELD_MARKS[1].format(name))
        return [piece for piece in pieces if piece]
