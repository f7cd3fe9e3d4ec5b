"""Tool calls for a model whose chat template has none: one line of JSON, held to the tool's schema."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from dspy import lm15

from kit.bridge.chat_demos import NO_MORE, NO_RESULT
from kit.models.local.decoding import Reply
from kit.values import digest

# A small model that has read a result tends to go on calling, and would never answer.
_MOST_CALLS_A_TURN = 4
ASK_FOR_WORDS = "\nTell me in a sentence."
_HOW_TO_CALL = 'To call one, reply with only {"tool": "NAME", "args": {...}}. If none is needed, answer in words.'


def _as_json(name: str, arguments: Any, schema: Any) -> str:
    return json.dumps({"tool": name, "args": arguments}, ensure_ascii=False)


def as_text(request: lm15.Request, small: bool = True, written: Callable[..., str] = _as_json) -> list[dict[str, str]]:
    """Plain turns: the tools listed first, earlier calls as the model must write them, and results as the user's."""
    system = [request.system if isinstance(request.system, str) else _text(request.system or ())]
    if request.tools:
        system += ["Tools:", *map(_listed, request.tools), "" if small else _HOW_TO_CALL]
    if (fields := _fields_to_write(request.config.response_format)) is not None:
        system.append(f"Reply in JSON: {fields}")
    messages = [{"role": "system", "content": text}] if (text := "\n".join(filter(None, system))) else []
    names: dict[str, str] = {}
    schemas = {tool.name: tool.parameters for tool in request.tools}
    for message in request.messages:
        lines = [_text(message.parts)]
        for part in message.parts:
            if part.type == "tool_call":
                names[part.id] = part.name
                lines.append(written(part.name, part.input, schemas.get(part.name, {})))
            elif part.type == "tool_result" and (result := _text(part.content)) != NO_RESULT:
                lines.append(f"The {names.get(part.id, 'last')} tool says: {result}")
        role = {"tool": "user", "developer": "system"}.get(message.role, message.role)
        content = "\n".join(filter(None, lines))
        # A demo that ends in a call is padded for providers. Here that would be a third of it, and be imitated.
        if (message.role, content) not in (("tool", ""), ("assistant", NO_MORE)):
            messages.append({"role": role, "content": content})
    return messages


def write_call(reply: Reply, request: lm15.Request, small: bool) -> Iterator[Any]:
    """Empty strings while it is written, and then the call. Nothing more if the model is to answer in text."""
    (tools, required), made = offered(request), calls_this_turn(request)
    if not tools or not (required or _wants_a_tool(reply, request, made, small)):
        return
    unused = [name for name in tools if name not in dict(made)] or list(tools)
    for names in (list(tools) if len(made) < _MOST_CALLS_A_TURN or not small else unused, unused):
        reply.text = '{"tool": "'
        if len(names) == 1:
            reply.add(json.dumps(names[0], ensure_ascii=False)[1:] + ",")
        else:
            yield from ("" for _ in reply.write_label(names, ","))
        schema = schema_of(tools[json.loads(reply.text[:-1] + "}")["tool"]])
        reply.add(' "args":')
        yield from ("" for _ in reply.write_arguments(schema, "}"))
        name, arguments = json.loads(reply.text).values()
        if (name, arguments) not in made:
            break
        if not required:  # It has that result already.
            reply.text, reply.cut_short = "", False
            return
    yield as_delta(request, name, arguments)


def offered(request: lm15.Request) -> tuple[dict[str, Any], bool]:
    """The tools that may be called, and whether one must be."""
    choice = request.config.tool_choice or lm15.ToolChoice()
    tools = {tool.name: tool for tool in request.tools if not choice.allowed or tool.name in choice.allowed}
    return {} if choice.mode == "none" else tools, choice.mode == "required"


def schema_of(tool: Any) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, **tool.parameters}


def as_delta(request: lm15.Request, name: str, arguments: Any, index: int = 0) -> lm15.ToolCallDelta:
    # The same id each time, so that the requests after it can be replayed.
    call_id = f"call_{digest([as_text(request), name, arguments], 12)}"
    return lm15.ToolCallDelta(json.dumps(arguments, ensure_ascii=False), index, call_id, name)


def _wants_a_tool(reply: Reply, request: lm15.Request, made: list[tuple[str, Any]], small: bool) -> bool:
    """A small model never thinks of a tool by itself, so it starts with one, unless it has been shown both ways."""
    if made or not small:
        return (len(made) < _MOST_CALLS_A_TURN or not small) and reply.would_begin_with("{")
    turns = zip(request.messages, request.messages[1:], strict=False)
    ways = {answer.text is None for asked, answer in turns if (asked.role, answer.role) == ("user", "assistant")}
    return len(ways) < 2 or reply.would_begin_with("{")


def calls_this_turn(request: lm15.Request) -> list[tuple[str, Any]]:
    calls: list[tuple[str, Any]] = []
    for message in request.messages:
        new = [(part.name, part.input) for part in message.parts if part.type == "tool_call"]
        calls = [] if message.role == "user" else calls + new
    return calls


def _text(parts: Any) -> str:
    return "".join(part.text for part in parts if part.type == "text")


def _listed(tool: Any) -> str:
    return f"{tool.name}({_names(tool.parameters)}): {' '.join((tool.description or '').split())}"


def _fields_to_write(response_format: Any) -> str | None:
    """None for DSPy's short format, whose prompt says so already."""
    schema = response_format and response_format.get("name") != "reply" and response_format.get("schema")
    return _names(schema) if schema else None


def _names(schema: dict[str, Any]) -> str:
    notes = {
        name: isinstance(field, dict) and field.get("description")
        for name, field in schema.get("properties", {}).items()
    }
    return ", ".join(f"{name}: {note.rstrip('.')}" if note else name for name, note in notes.items())
