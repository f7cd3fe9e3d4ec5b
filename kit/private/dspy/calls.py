"""Hooks on DSPy's model calls, and the private names behind them, alike for DSPy 3.4 and 3.5."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import dspy
from dspy import lm15
from dspy._vendor.lm15.result import StreamAccumulator as StreamAccumulator
from dspy._vendor.lm15.serde import message_from_dict as message_from_dict
from dspy._vendor.lm15.serde import message_to_dict as message_to_dict
from dspy.clients import execution
from dspy.clients.backend_selection import CLIENT_KEYS as CLIENT_KEYS
from dspy.clients.backend_selection import select_backend
from dspy.clients.call_result import CACHE_FORMAT as CACHE_FORMAT
from dspy.clients.call_result import CallResult as CallResult
from dspy.clients.errors import error_boundary as error_boundary
from dspy.clients.lm15_boundary import history_messages, request_kwargs
from dspy.utils.callback_context import ACTIVE_CALL_ID as ACTIVE_CALL_ID

from kit.private.dspy.adapters import adapter_for as adapter_for
from kit.private.dspy.providers import IS_3_4
from kit.private.patching import patch


def chat_messages(request: lm15.Request) -> list[dict[str, Any]]:
    """A request's messages as OpenAI-style dicts."""
    messages = history_messages(request)
    if not all(isinstance(message["content"], str) for message in messages):
        with suppress(lm15.UnsupportedFeatureError):  # parts that the chat format lacks stay in DSPy's own form
            return request_kwargs(lm15.Request(request.model, request.messages, request.system), "chat")["messages"]
    return messages


def chat_body(request: lm15.Request) -> dict[str, Any]:
    """What a request asks, in the terms of OpenAI's chat API."""
    body = request_kwargs(request, "chat")
    return {name: body[name] for name in ("messages", "tools", "response_format") if body.get(name)}


@dataclass(frozen=True)
class Prepared:
    """A call that DSPy is about to make. In 3.4 it may be OpenAI-style keywords, with no `Request`."""

    lm: dspy.BaseLM
    call: Any

    @classmethod
    def of(cls, lm: dspy.BaseLM, prompt: lm15.Request | str) -> Prepared:
        arguments: Any = (None, {}) if IS_3_4 else ({},)
        return cls(lm, execution.prepare(lm, prompt, *arguments))

    @property
    def messages(self) -> list[dict[str, Any]]:
        return chat_messages(self.call.request) if self.call.request else self.call.legacy["messages"]

    @property
    def request(self) -> lm15.Request:
        return self.call.request or execution._canonical(self.call)

    @property
    def may_cache(self) -> bool:
        return getattr(self.call, "managed", True) and getattr(self.lm, "_cache_responses", True)

    @property
    def rollout_id(self) -> Any:
        return {**self.call.kwargs, **self.call.legacy}.get("rollout_id") if IS_3_4 else self.call.rollout_id

    def setting(self, name: str) -> Any:
        return getattr(self.call.request.config, name) if self.call.request else self.call.legacy.get(name)

    @property
    def tools(self) -> Any:
        return self.call.request.tools if self.call.request else self.call.legacy.get("tools")

    def server(self) -> str | None:
        """The address that it goes to, where that is not the provider's own."""
        with error_boundary(self.lm.model):
            client = select_backend(self.lm, self.call.legacy if IS_3_4 else self.call.options).clients
        return client.get("api_base") or client.get("base_url")

    def cache_request(self) -> dict[str, Any]:
        """What DSPy keys the reply by, the same for sync and async calls."""
        key = self.call.key(self.lm, False) if IS_3_4 else replace(self.call, asynchronous=False).key(self.lm)
        return {name: value for name, value in key.items() if name not in execution.IGNORED_CACHE_KEYS}

    def uncached(self, seed: int | None = None) -> Any:
        """The call as `execute` takes it."""
        call, request = replace(self.call, cache=False), self.call.request
        if seed is None:
            return call
        if request:
            return replace(call, request=replace(request, config=replace(request.config, seed=seed)))
        return replace(call, legacy={**call.legacy, "seed": seed})

    def execute(self) -> CallResult:
        """Past DSPy's cache, callbacks and listeners."""
        with dspy.context(send_stream=None):
            return execution.execute(self.lm, self.uncached())

    async def aexecute(self) -> CallResult:
        with dspy.context(send_stream=None):
            return await execution.aexecute(self.lm, self.uncached())

    def engine(self, asynchronous: bool) -> Any:
        """What sends it. DSPy's own way to stream needs a listener on an event loop."""
        return execution._engine(self.lm, self.call, asynchronous)[0]


class Try:
    """One request of a call, which may be several candidates and retries."""

    def __init__(self, send: Callable[..., Any], lm: dspy.BaseLM, call: Any, *rest: Any) -> None:
        self._send, self.lm, self._call = send, lm, call
        *self._middle, self._state, self.results = rest
        self._earlier = len(self.results)
        self.request: lm15.Request | None = self._middle[1] if IS_3_4 else call.request

    def send(self) -> Any:
        if IS_3_4:
            self._middle[1] = self.request
        elif self.request is not self._call.request:
            self._call = replace(self._call, request=self.request)
        return self._send(self.lm, self._call, *self._middle, self._state, self.results)

    @property
    def result(self) -> CallResult:
        return self._state.result

    @property
    def was_streamed(self) -> bool:
        return dspy.settings.send_stream is not None and (self._state.emitted if IS_3_4 else self._state.retry_blocked)

    def forget(self) -> None:
        """Take back what arrived, so that it can be sent again."""
        if not self.was_streamed:
            vars(self._state).update(vars(type(self._state)()))
        del self.results[self._earlier :]

    def forbid_retries(self) -> None:
        self._state.retry_blocked = self._state.emitted = True


def hook_calls(redirect: Callable[..., tuple[dspy.BaseLM, Any, dict[str, Any]]]) -> None:
    """`redirect(lm, prompt, options)` returns the three that the call is made with, before any callback sees it."""
    for name in ("__call__", "acall"):
        _hook_call(name, redirect)


def _hook_call(name: str, redirect: Callable[..., Any]) -> None:
    @patch(dspy.BaseLM, name, takes=["prompt"])
    def redirected(call: Any, lm: dspy.BaseLM, prompt: Any = None, **options: Any) -> Any:
        other, prompt, options = redirect(lm, prompt, options)
        if other is not lm:
            return getattr(other, name)(prompt, **options)
        if lm.cache is None and options.get("cache") is not None:  # or `execute` could not tell the two apart
            lm = copy.copy(lm)
            lm.cache = options["cache"]
        return call(lm, **options) if prompt is None else call(lm, prompt, **options)


def hook_execution(
    run: Callable[[Prepared, Callable[[Any], CallResult]], CallResult],
    arun: Callable[[Prepared, Callable[[Any], Awaitable[CallResult]]], Awaitable[CallResult]],
) -> None:
    """`run(prepared, execute)` takes the place of DSPy's cache."""
    patch(execution, "execute", takes=["lm", "call"])(
        lambda execute, lm, call: run(Prepared(lm, call), lambda call: execute(lm, call))
    )
    patch(execution, "aexecute", takes=["lm", "call"])(
        lambda execute, lm, call: arun(Prepared(lm, call), lambda call: execute(lm, call))
    )


def hook_tries(send: Callable[[Try], None], asend: Callable[[Try], Awaitable[None]]) -> None:
    takes = ["lm", "call", "backend", "state", "results"]
    patch(execution, "_attempt", takes)(lambda *arguments: send(Try(*arguments)))
    patch(execution, "_aattempt", takes)(lambda *arguments: asend(Try(*arguments)))
