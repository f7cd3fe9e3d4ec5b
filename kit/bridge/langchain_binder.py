"""The binder for LangChain: it observes each call of a chat model, and adds its call site's tuning to the prompt."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, closing, nullcontext
from typing import Any

import dspy
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook

from kit import context
from kit.bridge import chat_demos
from kit.bridge.binding import ActiveBinding, Binding, active_binding
from kit.bridge.chat_site import ChatCall, ChatSite
from kit.bridge.tuning import Tuning
from kit.private.chat_models import offered_tools, wrap_chat_calls
from kit.private.patching import Blocking, Plan, afollow, follow

_TOOL_OPTIONS = {"tools", "functions", "toolConfig"}


class _Bound(ChatPromptValue):
    """A prompt that has been through the binder. A stream that falls back on `invoke` brings it here again."""


class _Messages(list[BaseMessage]):
    """As much of a prompt value as `generate_prompt` reads."""

    def to_messages(self) -> list[BaseMessage]:
        return list(self)


class _BoundCall:
    def __init__(self, active: ActiveBinding, model: Any, messages: list[BaseMessage], options: Any, run: Any) -> None:
        tools = {tool["name"]: tool for tool in offered_tools(options)} if _TOOL_OPTIONS & options.keys() else {}
        schema = (options.get("ls_structured_output_format") or {}).get("schema")
        asks = _schema_name(schema) if schema else "tools" if tools else "reply"
        self._tuned: list[tuple[Any, Tuning]] = []
        self.pooled: list[tuple[Binding, int]] = []  # Those of `_tuned` that have a pool.
        self.shortcut: Any = None  # The chat model that answers in its place, if any.
        self._binding, self._messages, self.lm = active.binding, messages, None
        self._model, self._options, self._observed = model, options, None
        self.recording: AbstractContextManager[list[Any]] = nullcontext([])
        self._structured = schema is not None
        self._tools, first = tools, messages[0]
        opening = first.content if first.type == "system" and isinstance(first.content, str) else ""
        for each in active.with_outer():
            node = each.node()
            observe = functools.partial(_observe, each, node, asks, run, model, messages, tools, opening, options)
            site, tuning, _ = each.match(observe, (node, asks, hash(opening)))
            if site and tuning:
                if tuning.pool:
                    self.pooled.append((each.binding, len(self._tuned)))
                self._tuned.append((site, tuning))
                if each.binding.models:
                    self.lm = each.binding.model_for(site) or self.lm
            if each.recorder:
                call = self._observed = observe()
                self.recording = each.recorder.call(
                    site, site.inputs_of(call) if isinstance(site, ChatSite) else {}, call
                )
                break
        self._is_recorded = bool(each.recorder)

    def use_pools(self) -> None:
        """Find a shortcut's answer, or else the nearest demos."""
        for binding, position in self.pooled:
            from kit.bridge.nearest import lookup, replies, texts  # Not at the top: only a pool needs them.

            site, tuning = self._tuned[position]
            assert tuning.pool
            query = texts.of_chat(tuning.pool, site, self._messages)
            as_answer = functools.partial(replies.Shortcut.of, self._model, self._options, self._tools, site.schema)
            demos, self.shortcut = lookup.look_up(binding, site, tuning, query, as_answer)
            self._tuned[position] = (
                site,
                tuning.model_copy(update={"demos": [*(tuning.demos or ()), *demos]}) if demos else tuning,
            )
            if self.shortcut:
                if self._observed:
                    self._observed.by_shortcut = True
                return

    def prompt(self, with_demos: bool = True) -> list[BaseMessage]:
        messages = self._messages
        for site, tuning in () if self.shortcut else self._tuned:
            messages = site.addition(tuning, self._tools, with_demos).added_to(messages, site.system_varies)
        return messages

    def shorter_prompt(self, error: Exception) -> list[BaseMessage]:
        if not any(tuning.demos for _, tuning in self._tuned):
            raise error
        self._binding.sent_without_demos(self._tuned[0][0].node)
        return self.prompt(with_demos=False)

    def note(self, results: list[Any], reply: Callable[[], Any]) -> None:
        if self._is_recorded:
            results.append(dspy.Prediction(reply=chat_demos.reply_of(reply(), self._structured)))

    def on_its_model(self) -> AbstractContextManager[Any]:
        if self.shortcut:  # As within a request, so that nothing counts, caches or replaces it.
            return context.using(sending=self.shortcut)
        return context.using(lm=self.lm) if self.lm else nullcontext()

    def plan(self) -> Plan[list[BaseMessage]]:
        if self.pooled:
            yield Blocking(self.use_pools)
        with self.recording as results, self.on_its_model():
            try:
                result = yield self.prompt()
            except ContextOverflowError as error:
                result = yield self.shorter_prompt(error)
            self.note(results, lambda: result.generations[0][0].message)
        return result


def _schema_name(schema: Any) -> str:
    if isinstance(schema, dict):
        return str(schema.get("function", schema).get("name") or schema.get("title") or "structured")
    return getattr(schema, "__name__", "structured")


def _observe(active: ActiveBinding, node: str, asks: str, run: Mapping[str, Any], *prompt: Any) -> ChatCall:
    def find_holder() -> str:
        from kit.bridge import holders  # Not at the top: serving needs it only for a tie.

        return holders.of_chat_call(active.callers, run.get("callbacks"), run.get("metadata") or {})

    return ChatCall(node, asks, find_holder, *prompt)


def _bind(model: Any, prompt: Any, options: Any, run: Any) -> _BoundCall | None:
    here = context.current()
    if (
        type(prompt) is _Bound
        or here.sending
        or not (active := here.binding or active_binding(lambda: "of a chat model"))
    ):
        return None
    if hasattr(prompt, "to_messages"):
        messages = prompt.to_messages()
    else:
        messages = [HumanMessage(prompt)] if isinstance(prompt, str) else convert_to_messages(_listed(prompt))
    if not messages or chat_demos.TUNED in [message.id for message in messages[:4]]:
        return None
    return _BoundCall(active, model, messages, options, run() if callable(run) else run)


def _listed(prompt: Any) -> Sequence[Any]:
    return [prompt] if isinstance(prompt, BaseMessage) else prompt


def _generating(driver: Callable[..., Any]) -> Callable[..., Any]:
    def generate(method: Any, model: Any, prompts: list[Any], *args: Any, **options: Any) -> Any:
        if len(prompts) != 1 or (call := _bind(model, prompts[0], options, options)) is None:
            return method(model, prompts, *args, **options)
        return driver(call.plan(), lambda sent: method(call.shortcut or model, [_Messages(sent)], *args, **options))

    return generate


def _streaming(chunks_of: Callable[..., Any]) -> Callable[..., Any]:
    def stream(method: Any, model: Any, input: Any, config: Any = None, **options: Any) -> Any:
        if (call := _bind(model, input, options, lambda: ensure_config(config))) is None:
            return method(model, input, config, **options)

        def start(messages: list[BaseMessage]) -> Any:
            prompt = _Bound(messages=messages)
            with call.on_its_model():  # Another model is put in by a hook that may lie outside this one.
                if call.shortcut:
                    return getattr(call.shortcut, method.__name__)(prompt, config, **options)
                if call.lm:
                    return getattr(model, method.__name__)(prompt, config, **options)
                return method(model, prompt, config, **options)

        return chunks_of(call, start)

    return stream


def _chunks(call: _BoundCall, start: Callable[[list[BaseMessage]], Any]) -> Iterator[Any]:
    seen: list[Any] = []
    call.use_pools()
    with call.recording as results:
        try:
            with closing(start(call.prompt())) as chunks:
                for chunk in chunks:
                    seen.append(chunk)
                    yield chunk
        except ContextOverflowError as error:  # It comes before any chunk.
            for chunk in start(call.shorter_prompt(error)):
                seen.append(chunk)
                yield chunk
        call.note(results, lambda: _whole(seen))


async def _achunks(call: _BoundCall, start: Callable[[list[BaseMessage]], Any]) -> AsyncIterator[Any]:
    seen: list[Any] = []
    if call.pooled:
        await asyncio.to_thread(call.use_pools)
    with call.recording as results:
        try:
            async with aclosing(start(call.prompt())) as chunks:
                async for chunk in chunks:
                    seen.append(chunk)
                    yield chunk
        except ContextOverflowError as error:
            async for chunk in start(call.shorter_prompt(error)):
                seen.append(chunk)
                yield chunk
        call.note(results, lambda: _whole(seen))


def _whole(chunks: list[Any]) -> Any:
    return chunks[0] + chunks[1:] if len(chunks) > 1 else chunks[0]


def _events(method: Any, model: Any, input: Any, config: Any = None, **options: Any) -> Any:
    """Before version 3, events come from `stream`."""
    call = _bind(model, input, options, lambda: ensure_config(config)) if options.get("version") == "v3" else None
    if call is None:
        return method(model, input, config, **options)
    call.use_pools()
    with call.recording, call.on_its_model():
        return method(call.shortcut or model, _Bound(messages=call.prompt()), config, **options)


class _CallersOfTheRun:
    """Read by LangChain as it would read a context variable, to find a handler for each run."""

    name = "kit_callers"

    def get(self) -> Any:
        active = context.current().binding
        while active and not active.callers:
            active = active.outer
        return active and active.callers


@functools.cache
def install() -> None:
    """Outside a binding, the hooks change nothing."""
    wrap_chat_calls(_generating(follow), _generating(afollow), _streaming(_chunks), _streaming(_achunks), _events)
    register_configure_hook(_CallersOfTheRun(), inheritable=True)  # type: ignore[arg-type]
