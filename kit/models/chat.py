"""A DSPy model as a LangChain chat model."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from operator import itemgetter
from typing import Any

import dspy
from dspy import lm15
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ConfigDict, Field

from kit.models.failures import ModelSetupError, error_inside
from kit.models.identity import at_work, fingerprint, identity
from kit.models.prices import Price
from kit.models.settings import as_sent, seed_for, stated_price_of, with_settings
from kit.private.dspy.calls import Prepared, StreamAccumulator, error_boundary, message_from_dict, message_to_dict
from kit.private.dspy.providers import engine_of

_SIGNED = "signed_message"  # A provider may want its reasoning back, as it sent it, with the results of its tool calls.
_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")


class DspyChatModel(BaseChatModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    dspy_lm: dspy.BaseLM = Field(exclude=True)
    always_replays: bool = False

    @property
    def _llm_type(self) -> str:
        return "dspy"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model": self.dspy_lm.model, "settings": self.cache_identity}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> Any:
        provider, _, name = self.dspy_lm.model.partition("/")
        return {"ls_provider": provider, "ls_model_name": name or provider, "ls_model_type": "chat"}

    @property
    def cache_identity(self) -> str | None:
        lm, engine = self.dspy_lm, engine_of(self.dspy_lm)
        server = Prepared.of(lm, ".").server() or engine if isinstance(engine, str) else identity(engine)
        settings = {name: value for name, value in sorted(lm.kwargs.items()) if name != "api_key"}
        return server and fingerprint([lm.model, lm.model_type, server, settings])

    @property
    def price(self) -> Price | None:
        return stated_price_of(self.dspy_lm)

    @property
    def temperature(self) -> float | None:
        own = self.dspy_lm.kwargs.get("temperature")
        return getattr(engine_of(self.dspy_lm), "default_temperature", None) if own is None else own

    def seeded(self, options: dict[str, Any], cached: bool, sample: Any) -> dict[str, Any]:
        own = self.dspy_lm.kwargs
        seed = seed_for(
            engine_of(self.dspy_lm), options.get("seed", own.get("seed")), own.get("rollout_id"), cached, sample
        )
        return options if seed is None else {**options, "seed": seed}

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any) -> Runnable[Any, AIMessage]:
        kwargs.pop("strict", None)
        if tool_choice in ("any", True):
            tool_choice = "required"
        elif isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        if tool_choice:
            kwargs["tool_choice"] = tool_choice
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def with_structured_output(
        self, schema: Any = None, *, include_raw: bool = False, method: str = "function_calling", **kwargs: Any
    ) -> Runnable[Any, Any]:
        if method == "function_calling":
            return super().with_structured_output(schema, include_raw=include_raw, **kwargs)
        if method not in ("json_schema", "json_mode"):
            raise ModelSetupError(
                f'method={method!r} is unknown. Use "function_calling", "json_schema" or "json_mode".'
            )
        model = self.bind(response_format=json_format(schema) if schema else {"type": "json_object"})
        is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
        parser = PydanticOutputParser(pydantic_object=schema) if is_model else JsonOutputParser()
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parsed.with_fallbacks([unparsed], exception_key="parsing_error")

    def request_for(self, messages: list[BaseMessage], options: dict[str, Any]) -> lm15.Request:
        return self._prepare(messages, None, options).request

    def _prepare(self, messages: list[BaseMessage], stop: Any, options: dict[str, Any]) -> Prepared:
        body = {name: value for name, value in {**options, "stop": stop}.items() if value is not None}
        body.pop("stream", None)
        if "response_format" in body:
            body["response_format"] = json_format(body["response_format"])
        if not body.get("tools"):
            body = {k: v for k, v in body.items() if k not in ("tools", "tool_choice", "parallel_tool_calls")}
        with error_boundary(self.dspy_lm.model):
            request = lm15.request_from_openai_chat(
                {
                    "model": self.dspy_lm.model,
                    "messages": list(map(_openai_message, convert_to_openai_messages(messages))),
                    **body,
                }
            )
        signed = {
            reply.tool_calls[0]["id"]: message_from_dict(reply.additional_kwargs[_SIGNED])
            for reply in messages
            if isinstance(reply, AIMessage) and reply.tool_calls and _SIGNED in reply.additional_kwargs
        }
        if signed:
            request = replace(request, messages=tuple(_as_signed(turn, signed) for turn in request.messages))
        return Prepared.of(self.dspy_lm, with_settings(self.dspy_lm, request))

    def _generate(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> ChatResult:
        prepared = self._prepare(messages, stop, kwargs)
        with at_work(engine_of(self.dspy_lm)):
            return _result(prepared.execute())

    async def _agenerate(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> ChatResult:
        prepared = self._prepare(messages, stop, kwargs)
        with at_work(engine_of(self.dspy_lm)):
            return _result(await prepared.aexecute())

    def _stream(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> Iterator[Any]:
        prepared = self._prepare(messages, stop, kwargs)
        engine, reply = prepared.engine(asynchronous=False), StreamAccumulator(prepared.request)
        with error_boundary(self.dspy_lm.model), at_work(engine):
            if not hasattr(engine, "stream"):
                yield _chunk(prepared.execute().responses[0], with_text=True)
                return
            with closing(engine.stream(as_sent(self.dspy_lm, prepared.request))) as events:
                for event in events:
                    yield from _chunks(event, reply)

    async def _astream(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        prepared = self._prepare(messages, stop, kwargs)
        engine, reply = prepared.engine(asynchronous=True), StreamAccumulator(prepared.request)
        with error_boundary(self.dspy_lm.model), at_work(engine_of(self.dspy_lm)):
            if not hasattr(engine, "stream"):
                yield _chunk((await prepared.aexecute()).responses[0], with_text=True)
                return
            async with aclosing(engine.stream(as_sent(self.dspy_lm, prepared.request))) as events:
                async for event in events:
                    for chunk in _chunks(event, reply):
                        yield chunk


def json_format(schema: Any) -> dict[str, Any]:
    """OpenAI's `response_format` for a class, a JSON schema, a tool or such a format."""
    if isinstance(schema, dict) and schema.get("type") in ("json_object", "text"):
        return schema
    schema = schema.get("json_schema", schema) if isinstance(schema, dict) else schema
    if isinstance(schema, dict) and not {"name", "function"} & schema.keys():
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
    if isinstance(schema, dict) and "schema" in schema:
        return {"type": "json_schema", "json_schema": {k: v for k, v in schema.items() if k != "description"}}
    function = convert_to_openai_tool(schema)["function"]
    return {"type": "json_schema", "json_schema": {"name": function["name"], "schema": function["parameters"]}}


def _openai_message(message: dict[str, Any]) -> dict[str, Any]:
    """Without what only the provider that wrote it can read, such as reasoning blocks and marks for its cache."""
    kept = {name: message[name] for name in _MESSAGE_KEYS if name in message}
    if isinstance(blocks := kept["content"], list):
        readable = [block for block in blocks if kept["role"] != "assistant" or block.get("type") == "text"]
        kept["content"] = [{k: v for k, v in block.items() if k in ("type", block["type"])} for block in readable] or ""
    return kept | {"content": None} if kept.get("tool_calls") and not kept["content"] else kept


def _as_signed(turn: lm15.Message, signed: dict[Any, lm15.Message]) -> lm15.Message:
    def calls(message: lm15.Message) -> list[Any]:
        return [(part.id, part.name, part.input) for part in message.parts if part.type == "tool_call"]

    original = signed.get(made[0][0]) if (made := calls(turn)) else None
    return original if original and calls(original) == made else turn


def _fields(response: lm15.Response) -> dict[str, Any]:
    usage, message = response.usage, response.message
    finish_reason = "tool_calls" if response.finish_reason == "tool_call" else response.finish_reason
    fields: dict[str, Any] = {"response_metadata": {"model_name": response.model, "finish_reason": finish_reason}}
    if usage.input_tokens is not None and usage.output_tokens is not None:
        given = {"cache_read": usage.cache_read_tokens, "cache_creation": usage.cache_write_tokens}
        fields["usage_metadata"] = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "input_token_details": {name: count for name, count in given.items() if count},
            "output_token_details": {"reasoning": usage.reasoning_tokens} if usage.reasoning_tokens else {},
        }
    if response.tool_calls and any(getattr(part, "continuation", None) for part in (message, *message.parts)):
        fields["additional_kwargs"] = {_SIGNED: message_to_dict(message)}
    return fields


def _text(response: lm15.Response) -> str:
    parts = [part for part in response.message.parts if part.type in ("text", "refusal", "data")]
    return "".join(json.dumps(part.value) if part.type == "data" else part.text for part in parts)


def _result(result: Any) -> ChatResult:
    response = result.responses[0]
    calls = [{"id": call.id, "name": call.name, "args": dict(call.input)} for call in response.tool_calls]
    return ChatResult(
        generations=[ChatGeneration(message=AIMessage(_text(response), tool_calls=calls, **_fields(response)))]
    )


def _chunks(event: Any, reply: Any) -> Iterator[ChatGenerationChunk]:
    """Text as it comes, and tool calls once they are whole."""
    if event.type == "error":
        raise lm15.ProviderError(event.error.message, provider_code=event.error.provider_code or event.error.code)
    reply.push(event)
    if event.type == "delta" and event.delta.type == "text":
        yield ChatGenerationChunk(message=AIMessageChunk(content=event.delta.text))
    elif event.type == "end":
        if error := error_inside(response := reply.response(), from_a_server=not event.finish_reason):
            raise lm15.ServerError(str(error))
        yield _chunk(response, with_text=False)


def _chunk(response: lm15.Response, with_text: bool) -> ChatGenerationChunk:
    calls: Any = [
        {"id": call.id, "name": call.name, "args": json.dumps(call.input), "index": index}
        for index, call in enumerate(response.tool_calls)
    ]
    text = _text(response) if with_text else ""
    return ChatGenerationChunk(
        message=AIMessageChunk(content=text, tool_call_chunks=calls, chunk_position="last", **_fields(response))
    )
