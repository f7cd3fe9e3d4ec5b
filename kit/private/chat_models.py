"""Wrapping the public entry points of LangChain's chat models, and reading the tools in any provider's options."""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel

from kit.private.patching import patch

_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema", "inputSchema")


def wrap_chat_calls(
    generate: Callable[..., Any],
    agenerate: Callable[..., Any],
    stream: Callable[..., Any],
    astream: Callable[..., Any],
    events: Callable[..., Any],
) -> None:
    """Each takes `(method, model, ...)`. All come before the callbacks, so traces show the prompt as it is sent."""
    patch(BaseChatModel, "generate_prompt", takes=["prompts", "callbacks"])(generate)
    patch(BaseChatModel, "agenerate_prompt", takes=["prompts", "callbacks"])(agenerate)
    patch(BaseChatModel, "stream", takes=["input", "config"])(stream)
    patch(BaseChatModel, "astream", takes=["input", "config"])(astream)
    for name in ("stream_events", "astream_events"):
        patch(BaseChatModel, name, takes=["input", "version"])(events)


def offered_tools(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The functions that a request offers, each with its name, description and parameters."""
    return list(_functions(options.get("tools") or options.get("functions") or options.get("toolConfig")))


def _functions(tools: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tools, list | tuple):
        for tool in tools:
            yield from _functions(tool)
        return
    fields = tools.model_dump(exclude_none=True) if isinstance(tools, BaseModel) else tools
    if not isinstance(fields, dict):
        return
    if inner := next(filter(None, map(fields.get, ("function", "toolSpec", "function_declarations", "tools"))), None):
        yield from _functions(inner)
    elif fields.get("name"):
        schema = next(filter(None, map(fields.get, _SCHEMA_KEYS)), {"type": "object", "properties": {}})
        schema = (
            _from_gemini(schema) if schema.get("type") == "OBJECT" or "type_" in schema else schema.get("json", schema)
        )
        yield {"name": fields["name"], "description": fields.get("description") or "", "parameters": schema}


_GEMINI_TYPES = (None, "string", "number", "integer", "boolean", "array", "object", "null")


def _from_gemini(schema: dict[str, Any]) -> dict[str, Any]:
    kind = schema.get("type", schema.get("type_"))
    kind = _GEMINI_TYPES[kind] if isinstance(kind, int) else kind and str(getattr(kind, "value", kind)).lower()
    plain = {name: schema[name] for name in ("description", "enum", "required") if schema.get(name)}
    if kind:
        plain["type"] = [kind, "null"] if schema.get("nullable") else kind
    if "properties" in schema and kind == "object":
        plain["properties"] = {name: _from_gemini(inner) for name, inner in schema["properties"].items()}
    if schema.get("items"):
        plain["items"] = _from_gemini(schema["items"])
    if schema.get("any_of"):
        plain["anyOf"] = [_from_gemini(inner) for inner in schema["any_of"]]
    return plain
