"""Sending a candidate's prompts in place of a predictor's own, for the calls of one run only."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import dspy

from kit import context
from kit.bridge.catalog import Catalog, mismatch
from kit.bridge.holders import called_as, held_by
from kit.bridge.journal import Journal
from kit.bridge.lanes import in_lanes
from kit.bridge.slots import Sighting, Signature, Slot, base_name
from kit.models.meter import Meter, meter
from kit.private.dspy.batches import Work, wrap_batches
from kit.private.dspy.predictors import share_refine_hint, wrap_predictors
from kit.private.langgraph.graphs import before_root_runs
from kit.private.langgraph.node_path import current_namespace, keep_caller, node_path
from kit.redaction import redact

MOST_REMEMBERED = 2048


@dataclass(frozen=True, slots=True)
class Tuning:
    """What a program changes in one call."""

    signature: Signature | None
    demos: list[Any]
    keeps_demos: bool
    config: dict[str, Any]
    lm: dspy.BaseLM | None

    def apply(self, predictor: dspy.Predict, signature: Signature, kwargs: dict[str, Any]) -> None:
        if self.signature:
            kwargs["signature"] = self.signature
            share_refine_hint(signature, self.signature)
        kwargs["demos"] = [*self.demos, *kwargs.get("demos", predictor.demos)] if self.keeps_demos else self.demos
        if self.config:
            kwargs["config"] = self.config | kwargs.get("config", {})
        if self.lm:
            kwargs["lm"] = _sampling_like(predictor.lm, self.lm)


@dataclass
class Binding:
    """A program's prompts, and how to tell which call takes which."""

    catalog: Catalog
    stand_ins: dict[str, dspy.Predict]
    functions: dict[str, Any]
    held: WeakKeyDictionary[dspy.Predict, dict[str, str | None]] = field(default_factory=WeakKeyDictionary)
    # By node, signature and wording. Only a tuned graph fills it, since nothing edits its prompts.
    remembered: dict[tuple[Any, ...], tuple[Slot | None, Tuning | None]] = field(default_factory=dict)


@dataclass
class Scope:
    """A binding at work in one run. A tuned subgraph opens a scope inside its parent's."""

    binding: Binding
    levels_above: int = 0
    outer: "Scope | None" = None
    journal: Journal | None = None
    depth: int = field(default_factory=lambda: len(dspy.settings.caller_modules or ()))

    def bind(
        self, predictor: dspy.Predict, signature: Signature, kwargs: dict[str, Any], passes: tuple[bool, bool]
    ) -> Slot | None:
        """Rewrite `kwargs` with what the program holds for this call."""
        node, remembered = self.node(), self.binding.remembered
        if (match := remembered.get(key := (node, signature, signature.__doc__))) is None:
            holder = functools.partial(self.holder, predictor, node)
            prompt = Sighting(node, signature, list(kwargs.get("demos", predictor.demos)), holder, *passes)
            slot, _ = match = self._match(prompt)
            if slot and not (self.journal or slot.rebuilt or prompt.needed_holder):
                if len(remembered) >= MOST_REMEMBERED:
                    remembered.clear()
                remembered[key] = match
        slot, tuning = match
        if tuning:
            tuning.apply(predictor, signature, kwargs)
        return slot

    def _match(self, prompt: Sighting) -> tuple[Slot | None, Tuning | None]:
        slot = self.binding.catalog.match(prompt)
        stand_in = self.binding.stand_ins.get(slot.name) if slot else None
        if slot is None or stand_in is None:
            return slot, None
        instructions = slot.tuned_instructions(stand_in)
        edited = slot.instructions not in (None, prompt.instructions)
        if edited and slot.source is None and (instructions or not slot.rebuilt):
            was, now = slot.instructions, redact(prompt.instructions)
            if was != now:
                raise mismatch(f"The instructions of {slot.name} were {was!r} when it was tuned and are now {now!r}.")
        reworded = _reworded(prompt.signature, instructions) if instructions else None
        return slot, Tuning(reworded, stand_in.demos, slot.keeps_demos, stand_in.config, stand_in.lm)

    def node(self) -> str:
        return "/".join(node_path(current_namespace())[self.levels_above :])

    def holder(self, predictor: dspy.Predict, node: str) -> str:
        function = self.binding.functions.get(node)
        known = self.binding.held.setdefault(predictor, {})
        if node not in known:
            known[node] = held_by(function, predictor)
        return known[node] or called_as(function, (dspy.settings.caller_modules or ())[self.depth :] or [predictor])


active: ContextVar[Scope | None] = ContextVar("kit_scope", default=None)
_watching: dict[Meter, Catalog] = {}


def install() -> None:
    """Hook DSPy and LangGraph, once. Outside a scope the hooks change nothing."""
    wrap_predictors(_around_call)
    wrap_batches(_around_batch)
    before_root_runs(_before_root_run)


@contextmanager
def watching_for_escapes(catalog: Catalog) -> Iterator[None]:
    """A raw thread inherits the meters of the run that started it but not its binding, which gives it away."""
    with meter() as reading:
        _watching[reading] = catalog
        try:
            yield
        finally:
            del _watching[reading]


def _before_root_run(metadata: dict[str, Any]) -> None:
    if active.get():
        keep_caller(metadata)


def _around_batch(function: Work, items: Sequence[Any]) -> Work:
    return in_lanes(function, items) if active.get() or context.current().supervision else function


def _around_call(predictor: dspy.Predict, kwargs: dict[str, Any]) -> AbstractContextManager[Any] | None:
    scope = active.get()
    if scope is None:
        for reading in context.current().meters:
            if catalog := _watching.get(reading):
                fields = predictor.signature.input_fields, predictor.signature.output_fields
                catalog.escaped.add(base_name("", *fields)[1:])
        return None
    own = predictor.signature
    if own.__module__ == "dspy.predict.refine":  # Refine's own critic is not the user's to tune.
        return None
    passes = "demos" in kwargs, "signature" in kwargs
    while True:
        signature = dspy.ensure_signature(kwargs["signature"]) if "signature" in kwargs else own
        slot = scope.bind(predictor, signature, kwargs, passes)
        if scope.journal:
            inputs = {name: kwargs[name] for name in signature.input_fields if name in kwargs}
            return scope.journal.predictor_call(slot, inputs)
        if (scope := scope.outer) is None:
            return None


@functools.lru_cache(maxsize=512)
def _reworded(signature: Signature, instructions: str) -> Signature:
    return signature.with_instructions(instructions)


def _sampling_like(own: dspy.BaseLM | None, replacement: dspy.BaseLM) -> dspy.BaseLM:
    """BestOfN gets its different attempts by giving each a model with another rollout."""
    if own is None or "rollout_id" not in own.kwargs:
        return replacement
    return replacement.copy(rollout_id=own.kwargs["rollout_id"], temperature=own.kwargs.get("temperature"))
