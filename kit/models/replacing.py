"""Giving a LangChain call to the model that answers at every call site.

By then its tools and schema are in the shape of the provider that the author chose, so they are read back first.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import dspy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage
from pydantic import BaseModel

from kit import context
from kit.models.chat import DspyChatModel, json_format
from kit.models.chat_prices import PRICE_KEY
from kit.models.langchain import ChatEngine
from kit.models.limits import LIMITS_KEY
from kit.private.chat_models import offered_tools
from kit.private.dspy.providers import engine_of
from kit.private.langchain.calls import standard_params

# What LangChain's entry points take beside the model's own options.
_RUN_OPTIONS = ("config", "callbacks", "tags", "metadata", "run_name", "run_id", "ls_structured_output_format")
_SAMPLING = ("temperature", "max_tokens", "top_p", "seed")


def as_chat_model(lm: dspy.BaseLM, always_replays: bool = False) -> Any:
    """The chat model inside a DSPy model that wraps one, or else a new one around it."""
    model, bound = _chat_model_of(lm, always_replays)
    return model.bind(**bound) if bound else model


def _chat_model_of(lm: dspy.BaseLM, always_replays: bool = False) -> tuple[BaseChatModel, dict[str, Any]]:
    if not isinstance(engine := engine_of(lm), ChatEngine):
        return DspyChatModel(dspy_lm=lm, always_replays=always_replays, cache=False if lm.cache is False else None), {}
    model, bound = engine.configured(lm.kwargs)
    changes: dict[str, Any] = {"cache": False} if lm.cache is False and model.cache is not False else {}
    stated = {
        PRICE_KEY: getattr(lm, "price", None),
        LIMITS_KEY: (limits := getattr(lm, "limits", None)) and vars(limits),
    }
    if stated := {key: value for key, value in stated.items() if value}:
        changes["metadata"] = {**(model.metadata or {}), **stated}
    return model.model_copy(update=changes) if changes else model, bound


def replaced(model: BaseChatModel, options: dict[str, Any]) -> tuple[BaseChatModel, dict[str, Any], Any]:
    """The model and options to make a call with, and the format that its parser wants the reply already parsed in."""
    here = context.current()
    if here.lm is None or here.sending:
        return model, options, None
    target, own = _chat_model_of(here.lm)
    if target is model:
        return model, own | options, None
    asked = {**(vars(model).get("model_kwargs") or {}), **options}
    carried = own | _tool_options(target, asked, response_format := _response_format(model, asked))
    provider = "dspy" if isinstance(target, DspyChatModel) else standard_params(target).get("ls_provider")
    # Other providers have no mode for JSON of any shape, and a prompt for that mode has to ask for JSON anyway.
    if response_format and ("json_schema" in response_format or provider in ("dspy", "openai", "azure", "ollama")):
        carried["response_format"] = response_format
    if provider == "dspy":
        carried |= {name: options[name] for name in _SAMPLING if name in options}
    carried |= {name: options[name] for name in ("stop", *_RUN_OPTIONS) if name in options}
    watching = {name: value for name in ("callbacks", "tags", "disable_streaming") if (value := getattr(model, name))}
    return target.model_copy(update=watching) if watching else target, carried, asked.get("response_format")


def request_to(lm: dspy.BaseLM, model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any]) -> Any:
    """What `lm` would be sent in place of this call."""
    with context.using(lm=lm):
        _, carried, _ = replaced(model, options)
    sent = {name: value for name, value in carried.items() if name not in _RUN_OPTIONS}
    return DspyChatModel(dspy_lm=lm).request_for(messages, sent)


def _tool_options(target: BaseChatModel, asked: dict[str, Any], response_format: Any) -> dict[str, Any]:
    if not (functions := offered_tools(asked)):
        return {}
    choice = _tool_choice(
        asked.get("tool_choice") or asked.get("tool_config") or asked.get("toolConfig", {}).get("toolChoice")
    )
    if (asked.get("ls_structured_output_format") or {}).get("kwargs", {}).get("method") == "function_calling":
        choice = choice or "any"  # Some providers cannot be told to, but the parser expects a call.
    more: dict[str, Any] = {"tool_choice": choice} if choice else {}
    if response_format and standard_params(target).get("ls_provider") in ("openai", "azure"):
        more["strict"] = True  # OpenAI's client takes only strict tools beside a schema.
    if "parallel_tool_calls" in asked and isinstance(target, DspyChatModel):
        more["parallel_tool_calls"] = asked["parallel_tool_calls"]
    bound: Any = target.bind_tools([{"type": "function", "function": function} for function in functions], **more)
    return dict(getattr(bound, "kwargs", {}))


def _tool_choice(choice: Any) -> str | None:
    """A tool's name, "any", "none", or None to leave it to the model."""
    if isinstance(choice, BaseModel):
        choice = choice.model_dump(exclude_none=True, mode="json")
    if not isinstance(choice, dict):
        return "any" if choice in (True, "required") else None if choice in (False, "auto") else choice
    if inner := choice.get("function") or choice.get("tool") or choice.get("function_calling_config"):
        return _tool_choice(inner)
    if len(allowed := choice.get("allowed_function_names") or []) == 1:
        return allowed[0]
    mode = choice.get("type") or choice.get("mode") or next(iter(choice), "auto")
    return choice.get("name") or {"any": "any", "required": "any", "none": "none"}.get(
        str(getattr(mode, "value", mode)).lower()
    )


def _response_format(model: BaseChatModel, asked: dict[str, Any]) -> dict[str, Any] | None:
    settings = {**vars(model), **asked}
    output = settings.get("output_config") or {}
    if bedrock := output.get("textFormat"):
        return json_format(json.loads(bedrock["structure"]["jsonSchema"]["schema"]))
    anthropic = (output.get("format") or settings.get("output_format") or {}).get("schema")
    gemini = settings.get("response_json_schema") or settings.get("response_schema")
    ollama = settings.get("format")
    schema = settings.get("response_format") or anthropic or gemini or (isinstance(ollama, dict) and ollama)
    if schema:
        return json_format(schema)
    return (
        {"type": "json_object"}
        if ollama == "json" or settings.get("response_mime_type") == "application/json"
        else None
    )


def generate(method: Any, model: BaseChatModel, *args: Any, **options: Any) -> Any:
    model, options, parsed_as = replaced(model, options)
    return _with_parsed_replies(method(model, *args, **options), parsed_as)


async def agenerate(method: Any, model: BaseChatModel, *args: Any, **options: Any) -> Any:
    model, options, parsed_as = replaced(model, options)
    return _with_parsed_replies(await method(model, *args, **options), parsed_as)


def _with_parsed_replies(result: Any, parsed_as: Any) -> Any:
    for choices in result.generations if parsed_as else ():
        for choice in choices:
            choice.message.additional_kwargs.update(_parsed(choice.text, parsed_as))
    return result


def with_parsed(stream: Any, parsed_as: Any) -> Any:
    """The stream, and then a chunk with the whole reply parsed, as ChatOpenAI sends it."""

    def chunks() -> Iterator[Any]:
        text = ""
        for chunk in stream:
            text += chunk.text
            chunk.additional_kwargs.pop("parsed", None)
            yield chunk
        yield AIMessageChunk(content="", additional_kwargs=_parsed(text, parsed_as))

    async def achunks() -> AsyncIterator[Any]:
        text = ""
        async for chunk in stream:
            text += chunk.text
            chunk.additional_kwargs.pop("parsed", None)
            yield chunk
        yield AIMessageChunk(content="", additional_kwargs=_parsed(text, parsed_as))

    if not _is_a_model(parsed_as):
        return stream
    return chunks() if isinstance(stream, Iterator) else achunks() if isinstance(stream, AsyncIterator) else stream


def restore_parsed(reply: BaseMessage, options: dict[str, Any]) -> None:
    """The cache holds JSON, and ChatOpenAI's reply held an object."""
    if "parsed" in reply.additional_kwargs:
        with suppress(ValueError):
            reply.additional_kwargs.update(_parsed(reply.text, options.get("response_format")))


def _parsed(text: str, schema: Any) -> dict[str, Any]:
    return {"parsed": schema.model_validate_json(text)} if text and _is_a_model(schema) else {}


def _is_a_model(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, BaseModel)
