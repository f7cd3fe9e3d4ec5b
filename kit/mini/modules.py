"""Mini DSPy, 2 of 3: models, predictors, and the modules that hold them.

All that an optimizer needs is here: it can list a program's predictors, set their demos, and see what each one did.
"""

import copy
import json
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from kit.mini.signatures import Adapter, Field, Message, ParseError, Signature, Values, XMLAdapter


class Prediction(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}, only {', '.join(self)}.")
        return self[name]


class Example(Prediction):
    """A row of data. Whatever is not an input is a label."""

    def with_inputs(self, *names: str) -> Self:
        marked = type(self)(self)
        vars(marked)["input_names"] = names
        return marked

    def inputs(self) -> dict[str, Any]:
        if "input_names" not in vars(self):
            raise ValueError('Say which fields are inputs: Example(...).with_inputs("question").')
        return {name: self[name] for name in self.input_names}


class Reply(NamedTuple):
    text: str
    input_tokens: int = 0
    output_tokens: int = 0


class Call(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]
    reply: Reply


@dataclass
class LM:
    """`complete(messages, **options)` is the model. `price` is dollars per million input and output tokens."""

    name: str
    complete: Callable[..., Reply]
    price: tuple[float, float] = (0, 0)
    history: list[Call] = field(default_factory=list)

    def __call__(self, messages: list[Message], **options: Any) -> Reply:
        reply = self.complete(messages, **options)
        self.history.append(Call(messages, options, reply))
        return reply

    def dollars(self, reply: Reply) -> float:
        return (reply.input_tokens * self.price[0] + reply.output_tokens * self.price[1]) / 1e6

    def inspect_history(self, n: int = 1) -> str:
        """The last `n` calls, as the model saw them."""
        lines = []
        for call in self.history[-n:]:
            lines += [f"[{message['role']}]\n{message['content']}" for message in call.messages]
            lines.append(f"[reply]\n{call.reply.text}")
        return "\n\n".join(lines)


def chat_server(model: str, base_url: str, api_key: str = "") -> LM:
    """A model behind an OpenAI-compatible server."""

    def complete(messages: list[Message], **options: Any) -> Reply:
        options.pop("rollout_id", None)  # It only tells samples apart in a cache, and here there is none.
        body = json.dumps({"model": model, "messages": messages, **options}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Content-Type": "application/json"})
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with urllib.request.urlopen(request, timeout=120) as response:
            data = json.load(response)
        text, usage = data["choices"][0]["message"]["content"] or "", data.get("usage") or {}
        return Reply(text, usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))

    return LM(model, complete)


Trace = list[tuple["Predict", dict[str, Any], Prediction]]


@dataclass(frozen=True)
class Settings:
    lm: LM | None = None
    adapter: Adapter = field(default_factory=XMLAdapter)
    trace: Trace | None = None  # When it is a list, every predictor notes its call there.
    options: Values = field(default_factory=dict)


_settings: ContextVar[Settings] = ContextVar("mini_settings")


def settings() -> Settings:
    return _settings.get(None) or Settings()


@contextmanager
def context(**changes: Any) -> Iterator[None]:
    token = _settings.set(replace(settings(), **changes))
    try:
        yield
    finally:
        _settings.reset(token)


class Module:
    """Subclass it, keep predictors in attributes, and write `forward`."""

    forward: Callable[..., Prediction]

    def __call__(self, **inputs: Any) -> Prediction:
        return self.forward(**inputs)

    def named_predictors(self) -> list[tuple[str, Predict]]:
        """Every predictor held in an attribute, a list, a dict or another module, once each."""
        return list(_predictors_in(self, "self", set()))

    def reset_copy(self) -> Self:
        fresh = copy.deepcopy(self)
        for _, predictor in fresh.named_predictors():
            predictor.demos = []
        return fresh


def _predictors_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Predict]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Predict):
        yield path.removeprefix("self."), value
    elif isinstance(value, Module):
        for name, held in vars(value).items():
            yield from _predictors_in(held, f"{path}.{name}", seen)
    elif isinstance(value, dict | list | tuple):
        for key, held in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _predictors_in(held, f"{path}[{key!r}]", seen)


class Predict(Module):
    """One model call. Its demos are the only thing that the optimizers change."""

    def __init__(self, signature: Signature | str) -> None:
        self.signature = Signature.parse(signature) if isinstance(signature, str) else signature
        self.demos: list[Values] = []

    def forward(self, **inputs: Any) -> Prediction:
        if absent := [wanted.name for wanted in self.signature.inputs if wanted.name not in inputs]:
            raise TypeError(f"The predictor also needs {', '.join(absent)}.")
        now = settings()
        try:
            prediction = self._ask(now.adapter, inputs)
        except ParseError:
            if now.adapter.fallback is None:
                raise
            prediction = self._ask(now.adapter.fallback, inputs)
        if now.trace is not None:
            now.trace.append((self, inputs, prediction))
        return prediction

    def _ask(self, adapter: Adapter, inputs: Values) -> Prediction:
        now = settings()
        if now.lm is None:
            raise RuntimeError("There is no model. Call the program inside `with context(lm=...)`.")
        messages = adapter.format(self.signature, self.demos, inputs)
        reply = now.lm(messages, **now.options, **adapter.options(self.signature))
        return Prediction(adapter.parse(self.signature, reply.text))


class ChainOfThought(Module):
    """A predictor with one more output, which the model writes first."""

    reasoning = Field("reasoning", str, "Work it out here first.")

    def __init__(self, signature: Signature | str) -> None:
        plain = Signature.parse(signature) if isinstance(signature, str) else signature
        self.predict = Predict(replace(plain, outputs=(self.reasoning, *plain.outputs)))

    def forward(self, **inputs: Any) -> Prediction:
        return self.predict(**inputs)


@dataclass(eq=False)
class BestOfN(Module):
    """Samples up to N times, and stops at the first reward that reaches the threshold. Only the best is traced."""

    module: Module
    N: int
    reward_fn: Callable[[dict[str, Any], Prediction], float]
    threshold: float

    def forward(self, **inputs: Any) -> Prediction:
        outer = settings()
        attempts: list[tuple[float, Prediction, Trace]] = []
        for rollout in range(self.N):
            trace: Trace = []
            with context(trace=trace, options={**outer.options, "temperature": 1.0, "rollout_id": rollout}):
                try:
                    prediction = self.module(**inputs)
                except ParseError:
                    continue
                attempts.append((self.reward_fn(inputs, prediction), prediction, trace))
            if attempts[-1][0] >= self.threshold:
                break
        if not attempts:
            raise ParseError(f"None of {self.N} samples could be parsed.")
        _, prediction, trace = max(attempts, key=lambda attempt: attempt[0])
        if outer.trace is not None:
            outer.trace.extend(trace)
        return prediction
