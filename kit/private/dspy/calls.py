"""Routes DSPy's model calls through the gateway."""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache, wraps
from typing import Any
from urllib.parse import urlsplit

import dspy
from dspy import lm15
from dspy._vendor.lm15.registry import lookup
from dspy.clients import base_lm, execution
from dspy.clients.backend_selection import resolve, select_backend
from dspy.clients.call_result import CACHE_FORMAT, CallResult, response_text
from dspy.clients.errors import error_boundary
from dspy.clients.lm15_boundary import history_messages, request_kwargs
from dspy.clients.model_metadata import model_info
from dspy.utils.callback_context import ACTIVE_CALL_ID

from kit import context
from kit.models import gateway
from kit.models.identity import digest, identity
from kit.models.prices import Price, cost, input_share, stated_price
from kit.models.usage import Call
from kit.private.dspy.adapters import adapter_for as adapter_for
from kit.private.dspy.adapters import choose_adapter_by_model

# DSPy keeps 10,000 whole prompts on every model and module. Under a meter, memory should not grow with the rows.
METERED_HISTORY = 1000
_DEFAULT_URLS = {
    "openai": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}


def chat_messages(request: lm15.Request) -> list[dict[str, Any]]:
    """A request's messages as OpenAI-style dicts."""
    messages = history_messages(request)
    if not all(isinstance(message["content"], str) for message in messages):
        with suppress(lm15.UnsupportedFeatureError):  # parts that the chat format lacks stay in DSPy's own form
            return request_kwargs(lm15.Request(request.model, request.messages, request.system), "chat")["messages"]
    return messages


def provider_host(provider: str) -> str | None:
    """Where a provider's own API is."""
    definition = lookup(provider)
    url = (definition and definition.access.base_url) or _DEFAULT_URLS.get(provider)
    return urlsplit(url).hostname if url else None


@lru_cache(maxsize=256)
def listed_price(provider: str, model: str) -> Price | None:
    """The price in the list that DSPy ships."""
    entry = model_info(provider, model)
    inputs, outputs = entry.get("input_cost_per_token"), entry.get("output_cost_per_token")
    return None if inputs is None or outputs is None else (inputs * 1e6, outputs * 1e6)


def route_of(lm: dspy.BaseLM) -> Any:
    """The provider and model that DSPy sends to by itself; None for a custom engine or a name it does not know."""
    with suppress(lm15.UnknownModelError, lm15.UnsupportedFeatureError):
        return resolve(lm) if isinstance(lm.engine, str) else None
    return None


async def open_files() -> None:
    """Open DSPy's cache and price list off the event loop, where servers such as `langgraph dev` forbid it."""
    if not _open_files.cache_info().currsize:
        await asyncio.to_thread(_open_files)


@cache
def _open_files() -> object:
    return dspy.cache, model_info("openai", "gpt-4o-mini")


def cache_key(request: dict[str, Any]) -> str | None:
    replies = dspy.cache
    return replies.cache_key(request) if replies.enable_disk_cache or replies.enable_memory_cache else None


def cache_get(request: dict[str, Any], key: str) -> Any:
    replies = dspy.cache
    record = replies.get(request)
    if record is not None and _disk_only():
        with replies._lock:
            replies.memory_cache.pop(key, None)
    return record


def cache_put(request: dict[str, Any], record: Any) -> None:
    dspy.cache.put(request, record, enable_memory_cache=not _disk_only())


def _disk_only() -> bool:
    return bool(dspy.cache.enable_disk_cache and context.current().meters)


class DspyExchange(gateway.Exchange[CallResult]):
    def __init__(self, lm: dspy.BaseLM, call: execution.PreparedCall) -> None:
        self.lm = lm
        self.engine = lm._capability_engine
        self.answered: list[CallResult] = []
        trial = context.current().trial or 0
        self.call = replace(call, request=self._sampled(call, trial), cache=False)
        self.request = self._cache_request(call, trial) if call.cache else None
        super().__init__(lm.model, cache_key(self.request) if self.request else None)
        self.id = ACTIVE_CALL_ID.get()

    def _sampled(self, call: execution.PreparedCall, trial: int) -> lm15.Request:
        """Give each trial its own seed, where the user fixed one or the engine asks for one."""
        seed = call.request.config.seed
        rollout = [seed, call.rollout_id, trial]
        if getattr(self.engine, "wants_seed", False) and (call.cache or any(rollout)):
            seed = int(digest(rollout)[:7], 16)
        elif seed is not None and trial:
            seed = int(digest([seed, trial])[:7], 16)
        else:
            return call.request
        return replace(call.request, config=replace(call.request.config, seed=seed))

    def _cache_request(self, call: execution.PreparedCall, trial: int) -> dict[str, Any] | None:
        """DSPy's own key, the same for sync and async calls, and told apart by server, engine and trial."""
        request = replace(call, asynchronous=False).key(self.lm)
        request = {name: value for name, value in request.items() if name not in execution.IGNORED_CACHE_KEYS}
        if isinstance(self.engine, str):
            with error_boundary(self.lm.model):
                client = select_backend(self.lm, call.options).clients
            server = client.get("api_base") or client.get("base_url")
        elif (server := identity(self.engine)) is None:
            return None
        return request | {name: value for name, value in (("server", server), ("trial", trial)) if value}

    def _stated_price(self) -> Price | None:
        return getattr(self.lm, "price", None) or stated_price(self.model) or getattr(self.engine, "price", None)

    def price(self) -> Price | None:
        if stated := self._stated_price():
            return stated
        route = route_of(self.lm)
        return listed_price(route.provider, route.model) if route else None

    def recall(self) -> CallResult | None:
        assert self.request and self.key
        record = cache_get(self.request, self.key)
        is_reply = isinstance(record, dict) and record.get("_dspy_format") == CACHE_FORMAT
        return CallResult.load(record) if is_reply else None

    def remember(self, result: CallResult) -> None:
        assert self.request
        cache_put(self.request, result.dump())

    def calls(self, result: CallResult) -> list[Call]:
        messages, price = chat_messages(self.call.request), self._stated_price()
        share = None if result.cost is None else result.cost / len(result.responses)
        calls = []
        for response in result.responses:
            inputs, outputs = response.usage.input_tokens, response.usage.output_tokens
            tool_calls = [
                {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": json.dumps(use.input)}}
                for use in response.tool_calls
            ]
            dollars = cost(price, inputs, outputs) if price else share
            calls.append(
                Call(
                    self.model,
                    input_tokens=inputs,
                    output_tokens=outputs,
                    dollars=dollars,
                    input_dollars=input_share(dollars, self.price(), outputs),
                    messages=messages,
                    reply=response_text(response) or "",
                    tool_calls=tool_calls,
                )
            )
        return calls

    def count_answered(self) -> None:
        """Count the candidates that were paid for before a later one failed."""
        for result in self.answered:
            if result.responses:
                self.count(result)


def install() -> None:
    _route_calls()
    _admit_attempts()
    _bound_history()
    _warn_of_truncation_once()
    choose_adapter_by_model()


def _route_calls() -> None:
    execute, aexecute = execution.execute, execution.aexecute

    @wraps(execute)
    def execute_through_gateway(lm: dspy.BaseLM, call: execution.PreparedCall) -> CallResult:
        if gateway.being_sent():
            return execute(lm, replace(call, cache=False))
        exchange = DspyExchange(lm, call)

        def send() -> CallResult:
            try:
                return execute(lm, exchange.call)
            except BaseException:
                exchange.count_answered()
                raise

        return gateway.run(exchange, send)

    @wraps(aexecute)
    async def aexecute_through_gateway(lm: dspy.BaseLM, call: execution.PreparedCall) -> CallResult:
        if gateway.being_sent():
            return await aexecute(lm, replace(call, cache=False))
        await open_files()
        exchange = DspyExchange(lm, call)

        async def send() -> CallResult:
            try:
                return await aexecute(lm, exchange.call)
            except BaseException:
                exchange.count_answered()
                raise

        return await gateway.arun(exchange, send)

    execution.execute, execution.aexecute = execute_through_gateway, aexecute_through_gateway


def _admit_attempts() -> None:
    """Ask the budgets before each request, since one call may be several candidates and retries."""
    attempt, aattempt = execution._attempt, execution._aattempt

    def admit(lm: dspy.BaseLM, results: list[CallResult]) -> None:
        exchange = gateway.being_sent()
        if isinstance(exchange, DspyExchange) and exchange.lm is lm:
            exchange.answered = results
            exchange.admit()

    @wraps(attempt)
    def admitted(lm: Any, call: Any, backend: Any, provider: Any, state: Any, results: Any) -> None:
        admit(lm, results)
        with _half_a_body_as_outage():
            attempt(lm, call, backend, provider, state, results)

    @wraps(aattempt)
    async def aadmitted(lm: Any, call: Any, backend: Any, provider: Any, state: Any, results: Any) -> None:
        admit(lm, results)
        with _half_a_body_as_outage():
            await aattempt(lm, call, backend, provider, state, results)

    execution._attempt, execution._aattempt = admitted, aadmitted


@contextmanager
def _half_a_body_as_outage() -> Iterator[None]:
    """DSPy retries a dropped connection, but not a response whose JSON stops halfway."""
    try:
        yield
    except (lm15.ProviderError, json.JSONDecodeError) as error:
        cut_off = isinstance(error, json.JSONDecodeError) or isinstance(error.__cause__, json.JSONDecodeError)
        if cut_off and getattr(error, "status", None) in (None, 200):
            raise lm15.TransportError(f"The response was cut off: {error}") from error
        raise


def _bound_history() -> None:
    record_history = base_lm.record_history

    @wraps(record_history)
    def record_recent_history(client: Any, entry: dict[str, Any]) -> None:
        record_history(client, entry)
        if context.current().meters:
            owners = (client, *(dspy.settings.caller_modules or ()))
            for history in (base_lm.GLOBAL_HISTORY, *(owner.history for owner in owners)):
                del history[:-METERED_HISTORY]

    base_lm.record_history = record_recent_history


def _warn_of_truncation_once() -> None:
    warned: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        exchange = gateway.being_sent()
        if not exchange or not str(record.msg).startswith("LM response was truncated"):
            return True
        first = exchange.model not in warned
        warned.add(exchange.model)
        return first

    logging.getLogger("dspy.clients.lm").addFilter(is_news)
