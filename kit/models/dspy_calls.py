"""A DSPy call, in the gateway's terms."""

import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

from dspy import lm15

from kit import context
from kit.models import cache, failures, gateway, sending
from kit.models.failures import error_inside
from kit.models.identity import at_work, fingerprint, identity
from kit.models.prices import Price, cost, input_share
from kit.models.settings import as_sent, is_sampled, price_of, redirect, seed_for, stated_price_of
from kit.models.usage import Call
from kit.private.dspy import calls
from kit.private.dspy.adapters import choose_adapter_by_model
from kit.private.dspy.calls import CallResult, Prepared, Try
from kit.private.dspy.providers import engine_of, keep_error_messages


class DspyExchange(gateway.Exchange[CallResult]):
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.lm, self.engine = prepared, prepared.lm, engine_of(prepared.lm)
        server = prepared.server() if isinstance(self.engine, str) else None
        super().__init__(self.lm.model, server, calls.ACTIVE_CALL_ID.get())
        self.retries, self.limits = self.lm.num_retries, getattr(self.lm, "limits", None)
        self.answered: list[CallResult] = []
        self._usage: dict[str, Any] = {}
        trial, sample = context.current().trial, None
        # `cache=None` is the default of `kit.lm`: fresh replies in production, and replays in an evaluation.
        replayed_only = self.lm.cache is None and trial is not None and prepared.may_cache
        if prepared.call.cache or replayed_only:
            sample = self._cache(
                server, trial, replayed_only and is_sampled(self.engine, prepared.setting("temperature"))
            )
        seed = seed_for(self.engine, prepared.setting("seed"), prepared.rollout_id, bool(self.key), sample)
        self.call = prepared.uncached(seed)

    def _cache(self, server: str | None, trial: int | None, sampled: bool) -> Any:
        """DSPy's own key, told apart by server, engine and trial, and by the order of schemas, which DSPy sorts."""
        if not isinstance(self.engine, str) and (server := identity(self.engine)) is None:
            return None
        schemas = [self.prepared.setting("response_format"), *map(_parameters, self.prepared.tools or ())]
        more = {"server": server, "trial": trial, "schemas": any(schemas) and fingerprint(schemas)}
        return self.cache_as(self.prepared.cache_request() | {k: v for k, v in more.items() if v}, sampled)

    def price(self) -> Price | None:
        return price_of(self.lm)

    def prompt(self) -> Any:
        return self.prepared.messages, self.prepared.tools

    def recall(self) -> CallResult | None:
        assert self.request
        record = cache.get(self.request)
        if not isinstance(record, dict) or record.get("_dspy_format") != calls.CACHE_FORMAT:
            return None
        if not self.took(record.get("model_seconds")):
            return None
        result, self._usage = CallResult.load(record), record["usage"]
        if context.current().row:  # A node that reads its usage must see the same, sent or replayed.
            result.usage, result.cache_hit = self._usage, False
        return None if any(map(error_inside, result.responses)) else result

    def remember(self, result: CallResult) -> None:
        assert self.request
        cache.put(self.request, result.dump() | {"model_seconds": self.model_seconds})

    def calls(self, result: CallResult) -> list[Call]:
        usage = result.usage or self._usage
        counts = [(usage.get("prompt_tokens"), usage.get("completion_tokens"))]
        if len(result.responses) > 1:
            counts = [(response.usage.input_tokens, response.usage.output_tokens) for response in result.responses]
        total = result.cost
        if hasattr(self.engine, "list_price"):  # It prices its own replies.
            shares = [(response.provider_data or {}).get("dollars") for response in result.responses]
            total = None if None in shares else sum(shares)
        price, messages, made = stated_price_of(self.lm), self.prepared.messages, []
        cached = chain((response.usage.cache_read_tokens for response in result.responses), repeat(0))
        for (inputs, outputs), output in zip(counts, result.outputs, strict=False):
            output = output if isinstance(output, dict) else {"text": output}
            dollars = cost(price, inputs, outputs, next(cached)) if price else total and total / len(counts)
            made.append(
                Call(
                    self.model,
                    input_tokens=inputs,
                    output_tokens=outputs,
                    dollars=dollars,
                    input_dollars=input_share(dollars, self.price(), outputs),
                    messages=messages,
                    reply=output.get("text") or "",
                    tool_calls=json.loads(json.dumps(output.get("tool_calls") or [], default=vars)),
                )
            )
        return made

    @contextmanager
    def executing(self) -> Iterator[None]:
        try:
            with at_work(self.engine):
                yield
        except BaseException:
            for result in self.answered:  # candidates that were paid for before a later one failed
                if result.responses:
                    self.count(result)
            raise


def _parameters(tool: Any) -> Any:
    return getattr(tool, "parameters", tool)


def _run(prepared: Prepared, execute: Callable[[Any], CallResult]) -> CallResult:
    if gateway.being_sent():
        return execute(prepared.uncached())
    exchange = DspyExchange(prepared)

    def send() -> CallResult:
        with exchange.executing():
            return execute(exchange.call)

    return gateway.run(exchange, send)


async def _arun(prepared: Prepared, execute: Callable[[Any], Awaitable[CallResult]]) -> CallResult:
    if gateway.being_sent():
        return await execute(prepared.uncached())
    await cache.open_files()
    exchange = DspyExchange(prepared)

    async def send() -> CallResult:
        with exchange.executing():
            return await execute(exchange.call)

    return await gateway.arun(exchange, send)


def _send(one: Try) -> None:
    def request() -> None:
        with _checked(one):
            one.send()

    with _sent_by(one) as exchange:
        return sending.send(exchange, request, lambda: not one.was_streamed) if exchange else request()


async def _asend(one: Try) -> None:
    async def request() -> None:
        with _checked(one):
            await one.send()

    with _sent_by(one) as exchange:
        return await (sending.asend(exchange, request, lambda: not one.was_streamed) if exchange else request())


@contextmanager
def _sent_by(one: Try) -> Iterator[DspyExchange | None]:
    """The exchange that this request belongs to, or None for a model that is called by another."""
    outer = gateway.being_sent()
    exchange = outer if isinstance(outer, DspyExchange) and outer.lm is one.lm else None
    if exchange:
        exchange.answered = one.results
    one.request = one.request and as_sent(one.lm, one.request)
    try:
        yield exchange
    except Exception:
        if outer and outer.managed and (exchange or outer.retries):
            one.forbid_retries()
        raise


@contextmanager
def _checked(one: Try) -> Iterator[None]:
    """Raise what DSPy would take for a reply, and name rightly what it would misjudge."""
    try:
        yield
        from_a_server = isinstance(engine_of(one.lm), str)
        if error := next(filter(None, (error_inside(each, from_a_server) for each in one.result.responses)), None):
            one.forget()
            code = error.get("code") if isinstance(error, dict) else None
            raise lm15.ProviderError(str(error), provider_code=code and str(code))
    except (lm15.ProviderError, json.JSONDecodeError) as error:
        failures.blame(error, one.lm.model)
        if (renamed := _renamed(error)) is None:
            raise
        raise renamed from error


def _renamed(error: Any) -> Exception | None:
    """An error of the class that makes DSPy retry an outage, shorten a history that overflows, and do no more."""
    cause, status = failures.cause_of(error), getattr(error, "status", None)
    message = getattr(error, "message", str(error))
    details = {"status": status, "retry_after": getattr(error, "retry_after", None)}
    if cause == "overflow" and not isinstance(error, lm15.ContextLengthError):
        return lm15.ContextLengthError(message, **details)
    if cause == "content" and not isinstance(error, lm15.InvalidRequestError):
        return lm15.InvalidRequestError(message, **details)
    if cause == "outage" and status in (None, 200) and not isinstance(error, lm15.ServerError | lm15.TimeoutError):
        return lm15.ServerError(f"The response was no reply: {message}", **details)
    return None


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


def install() -> None:
    calls.hook_calls(redirect)
    calls.hook_execution(_run, _arun)
    calls.hook_tries(_send, _asend)
    choose_adapter_by_model()
    keep_error_messages()
    _warn_of_truncation_once()
