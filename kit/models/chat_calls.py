"""A call of a LangChain chat model, in the gateway's terms."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import dspy
from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import get_llm_cache
from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import (
    BaseMessage,
    convert_to_openai_messages,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, ChatResult

from kit import context
from kit.models import cache, gateway, replacing, sending
from kit.models.chat import DspyChatModel
from kit.models.chat_prices import model_name, model_price, reply_cost
from kit.models.identity import at_work, fingerprint, identity, is_a_providers
from kit.models.limits import LIMITS_KEY, Limits
from kit.models.prices import Price, input_share
from kit.models.settings import is_sampled
from kit.models.usage import Call
from kit.private.chat_models import offered_tools
from kit.private.langchain import calls
from kit.private.langchain.retries import without_retries
from kit.values import plain

_CACHE_FORMAT = "kit-langchain-reply-2"
_ADDRESSES = ("openai_api_base", "anthropic_api_url", "base_url", "endpoint_url", "azure_endpoint", "region_name")
_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


class Entry(Protocol):
    """This call's place in the journal of the node that makes it."""

    def recall(self) -> Any: ...

    def note(self, replies: Any) -> None: ...


class ChatExchange(gateway.Exchange[ChatResult]):
    # Takes a function that describes the request. Durable tools set it.
    open_entry: ClassVar[Callable[[Callable[[], Any]], Entry | None]] = staticmethod(lambda describe: None)

    def __init__(self, model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any], run: Any) -> None:
        here = context.current()
        server = next(filter(None, map(vars(model).get, _ADDRESSES)), None)
        super().__init__(model_name(model, **options), server and str(server), str(run.run_id) if run else None)
        self.chat_model = self._original = model
        self.messages, self.options = messages, options
        self.limits = getattr(getattr(model, "dspy_lm", None), "limits", None) or _limits_in(model.metadata)
        self._own_cache, self._fills_own_cache = _own_cache(model), False
        if here.row:
            here.row.offered_tools.update(tool["name"] for tool in offered_tools(options))
        self._entry = ChatExchange.open_entry(lambda: [self.model, fingerprint(self._content())])
        sample = self._cache(model, here.trial)
        if isinstance(model, DspyChatModel):
            self.managed = True  # DSPy's retries do not cover a stream that is read from its engine.
            self.options = model.seeded(options, cached=bool(self.key), sample=sample)
        elif here.trial:
            self._start_afresh(here.trial)
        # A key of its own makes the gateway ask the journal and the user's cache, whose hits are no spending.
        if self._entry is not None or self._own_cache is not None:
            self.key = self.key or uuid.uuid4().hex

    def _content(self) -> list[Any]:
        # Ids and response metadata differ from run to run and are not sent.
        skipped = {"id", "response_metadata", "usage_metadata", "artifact"}
        messages = [plain({k: v for k, v in vars(message).items() if k not in skipped}) for message in self.messages]
        return [messages, {name: value for name, value in sorted(self.options.items()) if value is not None}]

    def _cache(self, model: BaseChatModel, trial: int | None) -> Any:
        always = isinstance(model, DspyChatModel) and model.always_replays
        if model.cache is False or (trial is None and not always):
            return None
        name = identity(model)
        if not (request := name and fingerprint([name, self.model, *self._content(), trial or 0])):
            return None
        temperature = self.options.get("temperature", getattr(model, "temperature", None))
        sampled = is_sampled(model, temperature) and self._own_cache is None and not always
        return self.cache_as({"format": _CACHE_FORMAT, "request": request}, sampled)

    def _start_afresh(self, trial: int) -> None:
        """Get past the user's own cache and fixed seed, either of which would repeat the first trial."""
        changes: dict[str, Any] = {} if self._own_cache is None else {"cache": False}
        self._own_cache = None
        if isinstance(seed := self.options.get("seed"), int):
            self.options = {**self.options, "seed": seed + trial}
        elif isinstance(seed := getattr(self.chat_model, "seed", None), int):
            changes["seed"] = seed + trial
        self.chat_model = self.chat_model.model_copy(update=changes) if changes else self.chat_model

    @contextmanager
    def working(self) -> Iterator[None]:
        if isinstance(self.chat_model, DspyChatModel):
            self.retries = self.chat_model.dspy_lm.num_retries
        elif self.managed:
            self.chat_model, self.retries = without_retries(self.chat_model)
        with at_work(self._original):
            yield

    def keep_errors_out_of_own_cache(self) -> None:
        """LangChain would store a reply before it is checked."""
        if self._own_cache is not None and is_a_providers(type(self._original)):
            self.chat_model, self._fills_own_cache = self.chat_model.model_copy(update={"cache": False}), True

    def checked(self, result: ChatResult) -> ChatResult:
        if context.current().supervision and _failed(result):
            raise dspy.LMServerError("The server answered with no reply, or ended it with an error.", model=self.model)
        return result

    def price(self) -> Price | None:
        return model_price(self.chat_model, self.model)

    def prompt(self) -> Any:
        return [(message.content, getattr(message, "tool_calls", ())) for message in self.messages], self.options

    def recall(self) -> ChatResult | None:
        record = self._entry and self._entry.recall()
        record = record or (self.request and cache.get(self.request))
        if record and self.took(record[0].get("model_seconds")):
            # A fresh id, or `add_messages` would take the reply for an edit of the original.
            replies = [m.model_copy(update={"id": f"lc_run--{uuid.uuid4()}"}) for m in messages_from_dict(record)]
            for reply in replies:
                replacing.restore_parsed(reply, self.options)
            return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])
        if self._own_cache is None or not self.took(None):
            return None
        result = calls.look_up(self._own_cache, self._original, self.messages, self.options)
        return None if result and _failed(result) else result

    def remember(self, result: ChatResult) -> None:
        if _failed(result):
            return
        record = [plain(message_to_dict(choice.message)) for choice in result.generations]
        if self._own_cache is not None and self._fills_own_cache:
            self._own_cache.update(*calls.cache_key(self._original, self.messages, self.options), result.generations)
        if self._entry:
            self._entry.note(record)
        if self.request:
            cache.put(self.request, [choice | {"model_seconds": self.model_seconds} for choice in record])

    def calls(self, result: ChatResult) -> list[Call]:
        if not result.generations:
            return []
        reply = result.generations[0].message
        usage = getattr(reply, "usage_metadata", None) or {}
        *messages, answer = [_chat_message(message) for message in (*self.messages, reply)]
        dollars = reply_cost(self.chat_model, self.model, reply)
        call = Call(
            self.model,
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            dollars=dollars,
            input_dollars=input_share(dollars, self.price(), usage.get("output_tokens")),
            messages=messages,
            reply=str(reply.text),
            tool_calls=answer.get("tool_calls", ()),
        )
        return [call]


def finish_reasons(generation: Any) -> set[str]:
    metadata = {**(generation.generation_info or {}), **generation.message.response_metadata}
    return {str(metadata[key]).lower() for key in _FINISH_KEYS if metadata.get(key)}


def _failed(result: ChatResult) -> bool:
    return not result.generations or any("error" in finish_reasons(choice) for choice in result.generations)


def _limits_in(metadata: dict[str, Any] | None) -> Limits | None:
    return Limits(**caps) if (caps := (metadata or {}).get(LIMITS_KEY)) else None


def _own_cache(model: BaseChatModel) -> BaseCache | None:
    if model.cache is False:
        return None
    return model.cache if isinstance(model.cache, BaseCache) else get_llm_cache()


def _chat_message(message: BaseMessage) -> dict[str, Any]:
    try:
        return convert_to_openai_messages([message])[0]
    except ValueError, KeyError, TypeError:  # a provider's own block, which the chat format lacks
        return {"role": message.type, "content": plain(message.content)}


class _Tokens(BaseCallbackHandler):
    run_inline, seen = True, False

    def on_llm_new_token(self, *args: Any, **kwargs: Any) -> None:
        self.seen = True

    on_stream_event = on_llm_new_token


def _silence(exchange: ChatExchange, run_manager: Any) -> Callable[[], bool]:
    """Tells whether no token has gone out. One that has cannot be taken back, so its request is not sent again."""
    tokens = _Tokens()
    if exchange.managed and run_manager and run_manager.handlers:
        run_manager.handlers = [*run_manager.handlers, tokens]
    return lambda: not tokens.seen


def _run(generate: Any, model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
    if gateway.being_sent():
        return generate(model, messages, stop, run_manager, **options)
    exchange, sent = ChatExchange(model, messages, {"stop": stop, **options}, run_manager), False

    def request() -> ChatResult:
        return exchange.checked(generate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options))

    def send() -> ChatResult:
        nonlocal sent
        sent = True
        exchange.keep_errors_out_of_own_cache()
        with exchange.working():
            return sending.send(exchange, request, _silence(exchange, run_manager))

    result = gateway.run(exchange, send)
    if not sent:
        calls.replay_events(model, result, run_manager, options)
    return result


async def _arun(
    generate: Any, model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
) -> Any:
    if gateway.being_sent():
        return await generate(model, messages, stop, run_manager, **options)
    await cache.open_files()
    exchange, sent = ChatExchange(model, messages, {"stop": stop, **options}, run_manager), False

    async def request() -> ChatResult:
        result = await generate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options)
        return exchange.checked(result)

    async def send() -> ChatResult:
        nonlocal sent
        sent = True
        exchange.keep_errors_out_of_own_cache()
        with exchange.working():
            return await sending.asend(exchange, request, _silence(exchange, run_manager))

    result = await gateway.arun(exchange, send)
    if not sent:
        await calls.areplay_events(model, result, run_manager, options)
    return result


def hook_generation() -> None:
    calls.hook_generation(_run, _arun)
