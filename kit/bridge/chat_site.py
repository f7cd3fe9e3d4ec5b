"""A call of a LangChain chat model, and the call site that such calls belong to."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import dspy
from langchain_core.messages import BaseMessage
from pydantic_core import to_jsonable_python

from kit.bridge import chat_demos
from kit.bridge.sites import CallSite, ObservedCall, Signature
from kit.bridge.tuning import Demo, Tuning

MOST_SAMPLES = 32
LEAST_LIKENESS = 0.5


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
