"""Routes the calls of LangChain chat models through the gateway."""

import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from functools import wraps
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.load import dumps
from langchain_core.messages import (
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic_core import to_jsonable_python

from kit.errors import Halt
from kit.models import gateway, scope
from kit.models.identity import digest, fingerprint, identity
from kit.models.prices import Price, cost, input_share, stated_price
from kit.models.usage import Call
from kit.private.dspy.calls import cache_get, cache_key, cache_put, listed_price, open_files

_CACHE_FORMAT = "kit-langchain-reply-1"
_PROVIDERS = {"google_genai": "gemini", "google_vertexai": "vertex", "amazon_bedrock": "bedrock"}


def model_name(model: BaseChatModel, **options: Any) -> str:
    """`provider/model`, as DSPy would name it."""
    params = model._get_ls_params_with_defaults(**options)
    name = params.get("ls_model_name")
    return f"{params.get('ls_provider')}/{name}" if name else type(model).__name__


def model_price(model: BaseChatModel, name: str) -> Price | None:
    provider, _, bare_name = name.partition("/")
    stated = stated_price(name) or stated_price(bare_name) or getattr(model, "price", None)
    return stated or (listed_price(_PROVIDERS.get(provider, provider), bare_name) if bare_name else None)


def model_identity(model: BaseChatModel) -> str | None:
    first_seen = identity(model)
    return first_seen and digest([first_seen, model._get_ls_params_with_defaults()])


class ChatExchange(gateway.Exchange[ChatResult]):
    def __init__(self, model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any], run: Any) -> None:
        trial = scope.current().trial
        self.messages, self.options = messages, options
        self.own_cache = _own_cache(model)
        self.request = self._cache_request(model, trial) if trial is not None and model.cache is not False else None
        if trial:
            model = self._for_trial(model, trial)
        self.chat_model = model
        name = model_name(model, **options)
        key = cache_key(self.request) if self.request else None
        # A key of its own makes the gateway look in the user's cache, whose hits must not count as spending.
        super().__init__(name, key or (None if self.own_cache is None else uuid.uuid4().hex))
        self.request = self.request if key else None
        self.id = str(run.run_id) if run else None

    def _cache_request(self, model: BaseChatModel, trial: int) -> dict[str, Any] | None:
        # Ids and response metadata differ from run to run and are not sent.
        skipped = {"id", "response_metadata", "usage_metadata", "artifact"}
        messages = [_plain({k: v for k, v in vars(message).items() if k not in skipped}) for message in self.messages]
        options = {name: value for name, value in self.options.items() if value is not None}
        name = model_identity(model)
        request = name and fingerprint([name, messages, options, trial])
        return {"format": _CACHE_FORMAT, "request": request} if request else None

    def _for_trial(self, model: BaseChatModel, trial: int) -> BaseChatModel:
        """Get past the user's own cache and fixed seed, either of which would repeat the first trial."""
        changes: dict[str, Any] = {} if self.own_cache is None else {"cache": False}
        self.own_cache = None
        if isinstance(seed := self.options.get("seed"), int):
            self.options = {**self.options, "seed": seed + trial}
        elif isinstance(seed := getattr(model, "seed", None), int):
            changes["seed"] = seed + trial
        return model.model_copy(update=changes) if changes else model

    def price(self) -> Price | None:
        return model_price(self.chat_model, self.model)

    def recall(self) -> ChatResult | None:
        if self.request and self.key and (record := cache_get(self.request, self.key)):
            # A fresh id, or `add_messages` would take the reply for an edit of the original.
            replies = [m.model_copy(update={"id": f"lc_run--{uuid.uuid4()}"}) for m in messages_from_dict(record)]
            return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])
        if self.own_cache is not None:
            prompt = dumps([message.model_copy(update={"id": None}) for message in self.messages])
            found = self.own_cache.lookup(prompt, self.chat_model._get_llm_string(**self.options))
            if isinstance(found, list):
                return ChatResult(generations=self.chat_model._convert_cached_generations(found))
        return None

    def remember(self, result: ChatResult) -> None:
        if self.request:
            cache_put(self.request, [_plain(message_to_dict(choice.message)) for choice in result.generations])

    def calls(self, result: ChatResult) -> list[Call]:
        reply = result.generations[0].message
        usage = getattr(reply, "usage_metadata", None) or {}
        inputs, outputs = usage.get("input_tokens"), usage.get("output_tokens")
        *messages, answer = [_chat_message(message) for message in (*self.messages, reply)]
        dollars = cost(self.price(), inputs, outputs)
        call = Call(
            self.model,
            input_tokens=inputs,
            output_tokens=outputs,
            dollars=dollars,
            input_dollars=input_share(dollars, self.price(), outputs),
            messages=messages,
            reply=str(reply.text),
            tool_calls=answer.get("tool_calls", ()),
        )
        return [call]


def _own_cache(model: BaseChatModel) -> BaseCache | None:
    if model.cache is False:
        return None
    return model.cache if isinstance(model.cache, BaseCache) else get_llm_cache()


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def _chat_message(message: BaseMessage) -> dict[str, Any]:
    try:
        return convert_to_openai_messages([message])[0]
    except (ValueError, KeyError, TypeError):  # a provider's own block, which the chat format lacks
        return {"role": message.type, "content": _plain(message.content)}


def _as_one_chunk(result: ChatResult) -> ChatGenerationChunk:
    fields = result.generations[0].message.model_dump(exclude={"type"})
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


class _Streaming:
    """Stands in for a model in LangChain's streaming methods, which skip the path that `invoke` takes."""

    _stream_chat_model_events = _astream_chat_model_events = None
    _iter_v2_events, _aiter_v2_events = BaseChatModel._iter_v2_events, BaseChatModel._aiter_v2_events

    def __init__(self, model: BaseChatModel) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _stream(self, messages: list[BaseMessage], run_manager: Any = None, **options: Any) -> Iterator[Any]:
        exchange = ChatExchange(self._model, messages, options, run_manager)
        if result := exchange.recall():
            yield _as_one_chunk(exchange.count(result, replayed=True))
            return
        with exchange.sending():
            exchange.admit()
        chunks: list[ChatGenerationChunk] = []
        try:
            with closing(_iterate(exchange.chat_model._stream(messages, **exchange.options))) as source:
                while True:
                    with exchange.sending():
                        chunk = next(source, None)
                    if chunk is None:
                        break
                    chunks.append(chunk)
                    yield chunk
        finally:
            result = exchange.count(generate_from_stream(iter(chunks))) if chunks else None
        self._remember_if_whole(exchange, chunks, result)

    async def _astream(
        self, messages: list[BaseMessage], run_manager: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        await open_files()
        exchange = ChatExchange(self._model, messages, options, run_manager)
        if result := exchange.recall():
            yield _as_one_chunk(exchange.count(result, replayed=True))
            return
        with exchange.sending():
            exchange.admit()
        chunks: list[ChatGenerationChunk] = []
        try:
            async with aclosing(_aiterate(exchange.chat_model._astream(messages, **exchange.options))) as source:
                while True:
                    with exchange.sending():
                        chunk = await anext(source, None)
                    if chunk is None:
                        break
                    chunks.append(chunk)
                    yield chunk
        finally:
            result = exchange.count(generate_from_stream(iter(chunks))) if chunks else None
        self._remember_if_whole(exchange, chunks, result)

    def _remember_if_whole(self, exchange: ChatExchange, chunks: list[Any], result: ChatResult | None) -> None:
        if result:
            with exchange.sending():
                self._model._raise_if_stream_incomplete(chunks)
            exchange.remember(result)


def _iterate(source: Iterator[Any]) -> Any:
    yield from source


async def _aiterate(source: AsyncIterator[Any]) -> Any:
    async for item in source:
        yield item


def install() -> None:
    base: Any = BaseChatModel
    generate, agenerate = base._generate_with_cache, base._agenerate_with_cache

    @wraps(generate)
    def generate_through_gateway(
        model: BaseChatModel, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if gateway.being_sent():
            return generate(model, messages, stop, run_manager, **options)
        exchange = ChatExchange(model, messages, {"stop": stop, **options}, run_manager)
        sent = False

        def send() -> ChatResult:
            nonlocal sent
            sent = True
            exchange.admit()
            return generate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options)

        result = gateway.run(exchange, send)
        if not sent:
            model._replay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)
        return result

    @wraps(agenerate)
    async def agenerate_through_gateway(
        model: BaseChatModel, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if gateway.being_sent():
            return await agenerate(model, messages, stop, run_manager, **options)
        await open_files()
        exchange = ChatExchange(model, messages, {"stop": stop, **options}, run_manager)
        sent = False

        async def send() -> ChatResult:
            nonlocal sent
            sent = True
            exchange.admit()
            return await agenerate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options)

        result = await gateway.arun(exchange, send)
        if not sent:
            await model._areplay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)
        return result

    base._generate_with_cache, base._agenerate_with_cache = generate_through_gateway, agenerate_through_gateway
    base.agenerate = _letting_halts_out(base.agenerate)
    for name in ("stream", "astream", "_chat_model_stream_v3", "_achat_model_stream_v3"):
        setattr(base, name, _on_stand_in(getattr(base, name)))


def _letting_halts_out(agenerate: Any) -> Any:
    """LangChain takes a `BaseException` for a result and trips over it, which would make a halt catchable."""

    @wraps(agenerate)
    async def agenerate_or_halt(*args: Any, **kwargs: Any) -> Any:
        try:
            return await agenerate(*args, **kwargs)
        except AttributeError as error:
            if isinstance(error.obj, Halt):
                raise error.obj from None
            raise

    return agenerate_or_halt


def _on_stand_in(method: Any) -> Any:
    @wraps(method)
    def stream_through_gateway(model: BaseChatModel, *args: Any, **kwargs: Any) -> Any:
        return method(model if gateway.being_sent() else _Streaming(model), *args, **kwargs)

    return stream_through_gateway
