"""The binder for DSPy: it observes each call of a predictor, and applies its call site's tuning."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import dspy
from pydantic import TypeAdapter

from kit import context
from kit.bridge.binding import ActiveBinding, active_binding
from kit.bridge.sites import CallSite, ObservedCall, Signature, instructions_of, same_text
from kit.bridge.tuning import Demo, Tuning
from kit.private import predictors as hooks
from kit.private.patching import Blocking, Plan

_CALLING_LINE = re.compile(r"[\w<>]+\+\d")  # As a holder, it says that nothing lasting holds the predictor.
_NO_TEXT_FORM = re.compile(r"<[\w.]+ [^<>]*at 0x[0-9a-fA-F]+>")


@dataclass
class PredictorCall(ObservedCall):
    library: ClassVar[str] = "dspy"

    signature: Signature
    demos: list[Any]
    inputs: dict[str, Any]
    passes_demos: bool = False
    passes_signature: bool = False
    model: Any = None

    @property
    def instructions(self) -> str:
        return instructions_of(self.signature)

    def new_site(self) -> PredictorSite:
        return PredictorSite(
            node=self.node,
            holder=self.holder,
            instructions=self.instructions,
            inputs=list(self.signature.input_fields),
            outputs=list(self.signature.output_fields),
            types=field_types(self.signature),
            rebuilt=self.passes_signature or _CALLING_LINE.match(self.holder) is not None,
            keeps_demos=self.passes_demos,
            first_call=self,
        )


@dataclass(eq=False, kw_only=True)
class PredictorSite(CallSite):
    library: ClassVar[str] = "dspy"

    inputs: list[str]
    outputs: list[str]
    types: dict[str, str] | None  # None where they vary by row.
    rebuilt: bool = False  # Its signature is made anew on each call, so its wording and choices may vary unseen.
    keeps_demos: bool = False  # Its own demos vary by row; tuned ones go before them.
    # For a field and the type of the column of that name, what turns it into what the call gets, if that is known.
    conversions: dict[tuple[str, type], Callable[[Any], Any] | None] = field(default_factory=dict, compare=False)

    @property
    def asks(self) -> str:
        return f"{','.join(self.inputs)}->{','.join(self.outputs)}"

    def learn(self, call: PredictorCall) -> None:
        if self.first_call is None and self.seen_elsewhere:
            self.first_call = call
            self.merge(call.new_site())
            self.rebuilt |= self.types is None or self.instructions is None
            self.keeps_demos |= not self.seen_elsewhere(call.demos)
        if (first := self.first_call) is None:  # Loaded from a file, and called for the first time.
            self.first_call = call if self._worded_like(call) else None
            return
        if call.instructions != first.instructions:
            self.instructions = None
        if call.signature is not first.signature:
            self.rebuilt = True
            if field_types(call.signature) != self.types:
                self.types = None
        if call.passes_demos or call.demos != first.demos:
            self.keeps_demos = True

    def learn_row(self, row_key: str, row_inputs: Mapping[str, Any], call: PredictorCall) -> None:
        for name in row_inputs.keys() & call.inputs.keys():
            given, sent = row_inputs[name], call.inputs[name]
            key = (name, type(given))
            if type(given) is not type(sent) and sent is not None and key not in self.conversions:
                self.conversions[key] = _conversion(given, sent)

    def merge(self, other: Self) -> None:
        self.instructions = self.instructions if other.instructions == self.instructions else None
        self.types = self.types if other.types == self.types else None
        self.rebuilt |= other.rebuilt
        self.keeps_demos |= other.keeps_demos

    @classmethod
    def choose(cls, candidates: list[Self], call: PredictorCall, node_edited: Callable[[], bool]) -> Self | None:
        worded_alike = [site for site in candidates if site._worded_like(call)]
        if len(worded_alike) == 1 and (len(candidates) == 1 or worded_alike[0].instructions is not None):
            return worded_alike[0]
        return next((site for site in candidates if site.holder == call.holder), None)

    def fit(self, tuning: Tuning, call: PredictorCall) -> tuple[Tuning, str | None]:
        if self.first_call:
            return tuning, None
        drift, retyped = None, []
        if not self._worded_like(call) and (tuning.instructions or not self.rebuilt):
            drift = f"The instructions of {self.name} have been edited since it was tuned."
            tuning = tuning.model_copy(update={"instructions": None})
        if self.types and (types := field_types(call.signature)) != self.types:
            changed = [name for name in types if types[name] != self.types.get(name)]
            if retyped := [name for name in changed if not (self.rebuilt and "Literal[" in types[name])]:
                drift = (
                    f"Field {retyped[0]} of {self.name} was {self.types[retyped[0]]} and is now {types[retyped[0]]}."
                )
                demos = [demo for demo in tuning.demos or () if _has_types(demo, retyped, call.signature)]
                tuning = tuning.model_copy(update={"demos": demos or None})
        if drift and tuning.pool:  # A shortcut would hide the edit, and the pool's demos may have the old types.
            tuning = tuning.model_copy(update={"shortcut": None, "nearest": 0 if retyped else tuning.nearest})
        return tuning, drift

    def signature(self) -> Signature:
        if self.first_call:
            return self.first_call.signature
        fields = {name: dspy.InputField() for name in self.inputs}
        return dspy.Signature(fields | {name: dspy.OutputField() for name in self.outputs})

    def demo(self, example: Any) -> Demo | None:
        """DSPy leaves out a demo that lacks every input or every output."""
        demo = dict(self._plain_fields(example))
        return demo if demo.keys() & self.inputs and demo.keys() & self.outputs else None

    def tuned_parts(self, text: str) -> dict[str, Any]:
        return {} if self.instructions in (None, text) else {"instructions": text}

    def full_instructions(self, tuning: Tuning) -> str:
        if self.instructions is None:  # Not those of whichever row came first, or a compile would not be repeatable.
            return "These instructions vary by row and are not tuned."
        return tuning.instructions or self.instructions

    @property
    def own_demos(self) -> list[Any]:
        return self.first_call.demos if self.first_call and not self.keeps_demos else []

    def _worded_like(self, call: PredictorCall) -> bool:
        return self.instructions is None or same_text(self.instructions, call.instructions)

    def _plain_fields(self, example: Any) -> Iterator[tuple[str, Any]]:
        declared = self.first_call.signature.fields if self.first_call else {}
        for name in (name for name in (*self.inputs, *self.outputs) if name in example):
            value = example[name]
            if (key := (name, type(value))) in self.conversions and not example.get("augmented"):
                try:
                    value = self.conversions[key](value)  # type: ignore[misc]
                except Exception:  # The model would be shown something that no call sends.
                    continue
            plain = hooks.serialize_for_json(value)
            if name in declared and name in self.inputs and plain is not value:
                sent = hooks.format_field_value(declared[name], value)
                plain = plain if hooks.format_field_value(declared[name], plain) == sent else sent
            if isinstance(value, str) or not _NO_TEXT_FORM.search(str(plain)):
                yield name, plain


def _conversion(given: Any, sent: Any) -> Callable[[Any], Any] | None:
    kind = type(sent)
    if hooks.serialize_for_json(given) == hooks.serialize_for_json(sent):
        return lambda value: value
    ways: list[Any] = [kind, *(getattr(kind, name, None) for name in ("from_path", "from_file", "model_validate"))]
    ways += [lambda value, name=name: getattr(value, name) for name in getattr(given, "__dict__", ())]
    for way in filter(None, ways):
        with suppress(Exception):
            if way(given) == sent:
                return way
    return None


def _has_types(demo: Demo, names: list[str], signature: Signature) -> bool:
    try:
        for name in demo.keys() & names:
            TypeAdapter(signature.fields[name].annotation).validate_python(demo[name])
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=256)
def field_types(signature: Signature) -> dict[str, str]:
    # Without module paths, which differ between a script and an import of it.
    bare = functools.partial(re.sub, r"<class '|'>|(?:\w+\.|<locals>\.)+(?=\w)", "")
    return {name: bare(repr(info.annotation)) for name, info in signature.fields.items()}


@functools.cache
def install() -> None:
    """Outside a binding, a row or `lm=`, the hooks change nothing."""
    hooks.wrap_predictors(_plan)
    hooks.wrap_batches(_in_callers_context)


def _plan(predictor: dspy.Predict, kwargs: dict[str, Any]) -> Plan[dict[str, Any]] | None:
    if lm := context.current().lm:
        kwargs["lm"] = _sampling_like(predictor.lm, lm)
    if predictor.signature.__module__ == "dspy.predict.refine":  # Refine's own critic is not the user's to tune.
        return None
    active = active_binding(lambda: _asks(predictor.signature))
    return _tuned_call(active, predictor, kwargs) if active else None


def _tuned_call(innermost: ActiveBinding, predictor: dspy.Predict, own: dict[str, Any]) -> Plan[dict[str, Any]]:
    kwargs = dict(own)
    recording: AbstractContextManager[list[Any]] = nullcontext([])
    answer = None
    for active in innermost.with_outer():
        signature = dspy.ensure_signature(kwargs["signature"]) if "signature" in kwargs else predictor.signature
        node = active.node()
        observe = functools.partial(_observe, active, node, predictor, signature, kwargs, own)
        site, tuning, _ = active.match(observe, (node, signature, signature.__doc__))
        if site and tuning:
            _apply(tuning, site, active.binding.model_for(site), predictor, signature, kwargs)
            if answer is None and (tuning.nearest or tuning.shortcut):
                answer = yield Blocking(_use_pool, active, site, tuning, predictor, signature, kwargs)
        if active.recorder:
            call = observe()
            call.by_shortcut = answer is not None
            recording = active.recorder.call(site, call.inputs, call)
            break
    with recording as results:
        if answer is not None:
            results.append(answer)
            return answer
        try:
            results.append((yield kwargs))
        except dspy.ContextWindowExceededError:
            if not kwargs.get("demos") or kwargs["demos"] is own.get("demos"):
                raise
            innermost.binding.sent_without_demos(node)
            results.append((yield kwargs | {"demos": own.get("demos", predictor.demos)}))
    return results[0]


def _observe(
    active: ActiveBinding,
    node: str,
    predictor: dspy.Predict,
    signature: Signature,
    kwargs: dict[str, Any],
    own: dict[str, Any],
) -> PredictorCall:
    def find_holder() -> str:
        from kit.bridge import holders  # Not at the top: serving needs it only for a tie.

        modules = (dspy.settings.caller_modules or ())[active.module_depth :] or [predictor]
        return holders.of_predictor(active.running_function(), predictor, modules)

    demos = list(kwargs.get("demos", predictor.demos))
    inputs = {name: kwargs[name] for name in signature.input_fields if name in kwargs}
    passes = "demos" in own, "signature" in own
    model = own.get("lm") or predictor.lm or dspy.settings.lm
    return PredictorCall(node, _asks(signature), find_holder, signature, demos, inputs, *passes, model)


def _apply(
    tuning: Tuning, site: Any, lm: Any, predictor: dspy.Predict, signature: Signature, kwargs: dict[str, Any]
) -> None:
    if tuning.instructions:
        kwargs["signature"] = _reworded(signature, tuning.instructions)
        hooks.share_refine_hint(signature, kwargs["signature"])
    if tuning.demos is not None:
        kwargs["demos"] = [*tuning.demos, *kwargs.get("demos", predictor.demos)] if site.keeps_demos else tuning.demos
    if tuning.settings:
        kwargs["config"] = tuning.settings | kwargs.get("config", {})
    if lm:
        kwargs["lm"] = _sampling_like(predictor.lm, lm)


def _use_pool(
    active: ActiveBinding, site: Any, tuning: Any, predictor: dspy.Predict, signature: Signature, kwargs: dict[str, Any]
) -> dspy.Prediction | None:
    """The shortcut's answer. Without one, the nearest demos are added to the call."""
    from kit.bridge.nearest import lookup, replies, texts  # Not at the top: only a pool needs them.

    inputs = {name: kwargs[name] for name in signature.input_fields if name in kwargs}
    query = texts.of_predictor(tuning.pool, inputs)
    if ({**predictor.config, **kwargs.get("config", {})}.get("n") or 1) > 1:
        query = query._replace(partial=True)
    demos, answer = lookup.look_up(
        active.binding, site, tuning, query, lambda label: replies.prediction(label, signature)
    )
    if demos:
        kwargs["demos"] = [*kwargs.get("demos", predictor.demos), *demos]
    if answer is not None and (trace := dspy.settings.trace) is not None and dspy.settings.max_trace_size > 0:
        trace.append((predictor, inputs, answer))
        del trace[: -dspy.settings.max_trace_size]
    return answer


@functools.lru_cache(maxsize=1024)
def _asks(signature: Signature) -> str:
    return f"{','.join(signature.input_fields)}->{','.join(signature.output_fields)}"


@functools.lru_cache(maxsize=512)
def _reworded(signature: Signature, instructions: str) -> Signature:
    return signature.with_instructions(instructions)


def _sampling_like(own: dspy.BaseLM | None, replacement: dspy.BaseLM) -> dspy.BaseLM:
    """BestOfN gets its different attempts by giving each a model with another rollout."""
    if own is None or "rollout_id" not in own.kwargs:
        return replacement
    return replacement.copy(rollout_id=own.kwargs["rollout_id"], temperature=own.kwargs.get("temperature"))


def _in_callers_context(function: hooks.Work, items: Sequence[Any]) -> hooks.Work:
    """Give a batch's threads LangGraph's config and the binding, and its calls an order that timing cannot change."""
    here = context.current()
    if not (here.binding or here.supervision):
        return function
    caller, began = copy_context(), context.next_position()
    positions = {id(item): index for index, item in enumerate(items)}

    def run(item: Any) -> Any:
        worker = copy_context()
        for variable, value in caller.items():
            if worker.get(variable) is None:
                variable.set(value)
        with context.using(batch_position=(*began, positions.get(id(item), 0))):
            return function(item)

    return lambda item: copy_context().run(run, item)
