"""The binder for LangChain: it observes each call of a chat model, and adds its call site's tuning to the prompt."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import dspy
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook
from pydantic_core import to_jsonable_python

from kit import context
from kit.bridge import chat_demos
from kit.bridge.binding import ActiveBinding, Binding, active_binding
from kit.bridge.sites import CallSite, ObservedCall, Signature
from kit.bridge.tuning import Demo, Tuning
from kit.private.chat_models import offered_tools, wrap_chat_calls
from kit.private.patching import Blocking, Plan, afollow, follow

MOST_SAMPLES = 32
LEAST_LIKENESS = 0.5
_TOOL_OPTIONS = {"tools", "functions", "toolConfig"}


@dataclass
class ChatCall(ObservedCall):
    library: ClassVar[str] = "langchain"

    model: Any
    messages: list[BaseMessage]
    tools: dict[str, dict[str, Any]]
    opening: str  # Its system message, if that comes first and is plain text.
    options: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def text(self) -> str:
        return "\n".join([m.content if isinstance(m.content, str) else m.text for m in self.messages])

    def new_site(self) -> ChatSite:
        return ChatSite(node=self.node, holder=self.holder, instructions="", asks_for=self.asks, first_call=self)


@dataclass(eq=False, kw_only=True)
class ChatSite(CallSite):
    """Its `instructions` are the part of the author's prompt that never varied. They are never replaced."""

    library: ClassVar[str] = "langchain"

    asks_for: str  # "reply", "tools", or the name of a schema.
    system_varies: bool = False
    tools: list[str] = field(default_factory=list)

    samples: dict[str, Any] = field(default_factory=dict, compare=False)
    template: Any = field(default=None, compare=False)
    labelled_demo: Callable[[Any], Demo | None] | None = field(default=None, compare=False)
    additions: dict[Any, Any] = field(default_factory=dict, compare=False)

    @property
    def asks(self) -> str:
        return self.asks_for

    @property
    def schema(self) -> str | None:
        return None if self.asks_for in ("reply", "tools") else self.asks_for

    @property
    def needs_callers(self) -> bool:
        return not self.instructions or "@" in self.name

    def afresh(self) -> Self:
        return replace(super().afresh(), samples={})

    def learn(self, call: ChatCall) -> None:
        self.first_call = self.first_call or call

    def learn_row(self, row_key: str, row_inputs: Mapping[str, Any], call: ChatCall) -> None:
        self.samples.setdefault(row_key, []).append((call, row_inputs))
        if len(self.samples) > MOST_SAMPLES:
            self.samples.pop(max(self.samples), None)

    def settle(self) -> None:
        from kit.bridge.chat_template import Sample, Template, texts_in  # Serving needs none of this.

        seen = [each for _, calls in sorted(self.samples.items()) for each in calls]
        if seen := seen or ([(self.first_call, {})] if self.first_call and not self.template else []):
            texts = ([text for _, text in texts_in(inputs)] for _, inputs in seen)
            self.template = Template(
                [*map(Sample, (chat_demos.split(call.messages)[0] for call, _ in seen), texts, strict=True)]
            )
            self.instructions, self.system_varies = self.template.instructions, self.template.system_varies
            self.first_call = seen[0][0]
            self.tools = [] if self.schema else sorted({name for call, _ in seen for name in call.tools})

    def inputs_of(self, call: ChatCall) -> dict[str, Any]:
        prompt, steps = chat_demos.split(call.messages)
        return {"request": self.template.request(prompt) if self.template else prompt[-1].text, "steps": steps}

    def continues(self, earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
        steps = earlier["steps"]
        return (
            earlier["request"] == later["request"] and later["steps"][: len(steps) + 1][:-1] == steps != later["steps"]
        )

    def merge(self, other: Self) -> None:
        """What varies was settled on the rows that found it."""

    @classmethod
    def choose(cls, candidates: list[Self], call: ChatCall, node_edited: Callable[[], bool]) -> Self | None:
        """By the calling code. Where that has moved or cannot be seen, by what is left of the prompt."""
        [first, *others] = candidates
        if (
            not others
            and first.instructions
            and (first._longest_line in call.opening or first._longest_line in call.text)
        ):
            return first
        if held := next((site for site in candidates if site.holder == call.holder), None):
            return held
        if not others and not first.instructions:
            return first if node_edited() else None
        likeness, alike = max(((site._likeness(call), site) for site in candidates), key=lambda pair: pair[0])
        return alike if likeness >= LEAST_LIKENESS else None

    def fit(self, tuning: Tuning, call: ChatCall) -> tuple[Tuning, str | None]:
        """The author's text is kept, so no edit of it is drift."""
        return tuning, None

    def addition(self, tuning: Tuning, tools: Collection[str], with_demos: bool) -> chat_demos.Addition:
        if tuning.nearest:  # Its demos are this call's alone.
            return chat_demos.Addition(tuning, tools, self.schema, with_demos)
        key = (id(tuning), with_demos, *tools)
        if (known := self.additions.get(key)) is None:
            if len(self.additions) >= 64:
                self.additions.clear()
            known = self.additions[key] = tuning, chat_demos.Addition(tuning, tools, self.schema, with_demos)
        return known[1]

    def signature(self) -> Signature:
        return _Chat

    def demo(self, example: Any) -> Demo | None:
        if self.labelled_demo and is_row(example):
            example = self.labelled_demo(example) or {}
        if not (example.get("request") and example.get("reply")):
            return None
        parts = {name: example[name] for name in _Chat.fields if example.get(name)}
        return to_jsonable_python(parts, fallback=str)

    def tuned_parts(self, text: str) -> dict[str, Any]:
        """Only the lines that are new. One that begins with a tool's name is a note on that tool."""
        known = {" ".join(line.split()) for line in self.full_instructions(Tuning()).splitlines()} - {""}
        guidance, notes = [], {}
        for line in (line for line in text.splitlines() if " ".join(line.split()) not in known):
            if (note := re.fullmatch(r"[-*\s]*`?([\w.-]+)`?: (.+)", line)) and note[1] in self.tools:
                notes[note[1]] = note[2].removeprefix(self._described(note[1])).strip()
            else:
                guidance.append(line)
        return {
            "instructions": "\n".join(guidance).strip() or None,
            "tool_notes": {k: v for k, v in notes.items() if v},
        }

    def full_instructions(self, tuning: Tuning) -> str:
        tools = [f"{name}: {self._described(name)} {tuning.tool_notes.get(name, '')}".strip() for name in self.tools]
        parts = (
            self.instructions or "Reply to the request.",
            tuning.instructions,
            "\n".join(tools and ["Tools:", *tools]),
        )
        return "\n\n".join(filter(None, parts))

    def stand_in(self, tuning: Tuning) -> dspy.Predict:
        predictor = super().stand_in(tuning)
        predictor.labelled_demo = self.labelled_demo or (lambda example: None)
        predictor.label_of = _label_of
        return predictor

    def _described(self, tool: str) -> str:
        offered = self.first_call.tools if self.first_call else {}
        return offered.get(tool, {}).get("description", "").strip().partition("\n")[0]

    @functools.cached_property
    def _longest_line(self) -> str:
        return max((self.instructions or "").splitlines(), key=len)

    def _likeness(self, call: ChatCall) -> float:
        words = {*(self.instructions or "").split(), *self.tools}
        return len(words & {*call.text.split(), *call.tools}) / max(len(words), 1)


class _Chat(dspy.Signature):
    request: Any = dspy.InputField(desc="the part of the prompt that differs from call to call")
    steps: list[Any] = dspy.InputField(desc="the tool calls made so far, with their results")
    reply: Any = dspy.OutputField(desc="text, structured output or tool calls")


def is_row(example: Any) -> bool:
    try:
        return bool(example.inputs().keys()) and not example.get("augmented")
    except AttributeError, ValueError:
        return False


def _label_of(demo: Any) -> str | None:
    """The first tool that a demo calls, or else its reply if that is short enough to be a class."""
    turns = [turn for turn in (*(demo.get("steps") or ()), demo.get("reply")) if isinstance(turn, dict)]
    called = (call["name"] for turn in turns for call in turn.get("tool_calls", ()))
    return next(called, None) or (reply if len(reply := str(demo.get("reply"))) <= 80 else None)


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
