"""What is known about a predictor: where it runs, and what its source says."""

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import dspy

from kit.bridge.holders import is_call_site

Signature = Any  # A subclass of dspy.Signature.


@dataclass
class Sighting:
    """One call of a predictor, with the prompt that it is about to send."""

    node: str
    signature: Signature
    demos: list[Any]
    find_holder: Callable[[], str]
    passes_demos: bool = False
    passes_signature: bool = False
    _holder: str | None = None

    def __post_init__(self) -> None:
        self.base = _base_name_in(self.node, self.signature)
        self.instructions = instructions_of(self.signature)

    @property
    def holder(self) -> str:
        self._holder = self._holder or self.find_holder()
        return self._holder

    @property
    def needed_holder(self) -> bool:
        """Whether its node and signature were too little to name it."""
        return self._holder is not None


@dataclass(eq=False)
class Slot:
    """A predictor of the graph. `instructions` and `types` are the source's, or None where they vary by row."""

    node: str
    inputs: list[str]
    outputs: list[str]
    holder: str
    instructions: str | None
    types: dict[str, str] | None
    rebuilt: bool = False  # Its signature is made anew on each call, so its wording and choices may vary unseen.
    keeps_demos: bool = False  # Its own demos vary by row; tuned ones go before them.
    name: str = ""
    source: Sighting | None = None
    rows: set[int] = field(default_factory=set)

    @classmethod
    def first_seen(cls, sighting: Sighting) -> "Slot":
        signature = sighting.signature
        return cls(
            sighting.node,
            list(signature.input_fields),
            list(signature.output_fields),
            sighting.holder,
            signature.instructions,
            field_types(signature),
            rebuilt=sighting.passes_signature or is_call_site(sighting.holder),
            keeps_demos=sighting.passes_demos,
            name=sighting.base,
            source=sighting,
        )

    @functools.cached_property
    def base(self) -> str:
        return base_name(self.node, self.inputs, self.outputs)

    def learn(self, sighting: Sighting) -> None:
        """Note what differs from the first call."""
        if self.source is None:  # Loaded from a file, and called for the first time.
            self.source = sighting if self.instructions in (None, sighting.instructions) else None
            return
        if sighting.instructions != self.instructions:
            self.instructions = None
        if sighting.signature is not self.source.signature:
            self.rebuilt = True
            if field_types(sighting.signature) != self.types:
                self.types = None
        if sighting.passes_demos or sighting.demos != self.source.demos:
            self.keeps_demos = True

    def retyped_field(self, sighting: Sighting) -> str | None:
        """A field whose type is not what it was."""
        types = field_types(sighting.signature)
        if self.types is None or types == self.types:
            return None
        changed = (name for name in types if types[name] != self.types.get(name))
        return next((name for name in changed if not (self.rebuilt and "Literal[" in types[name])), None)

    def usable(self, demos: Iterable[Any]) -> list[dict[str, Any]]:
        """The demos as the model sees them: DSPy drops those that lack every input or every output."""
        return [
            {name: demo[name] for name in (*self.inputs, *self.outputs) if name in demo}
            for demo in demos
            if any(name in demo for name in self.inputs) and any(name in demo for name in self.outputs)
        ]

    def stand_in(self, instructions: str | None = None, demos: Iterable[Any] | None = None) -> dspy.Predict:
        """The predictor that optimizers edit in this one's place."""
        if self.source:
            signature = self.source.signature
        else:
            fields = {name: dspy.InputField() for name in self.inputs}
            signature = dspy.Signature(fields | {name: dspy.OutputField() for name in self.outputs}, self.instructions)
        # GEPA matches trace steps by signature; the tag keeps equal signatures in two nodes apart.
        signature = signature.with_updated_fields(self.outputs[0], kit_predictor=self.name)
        if self.instructions is None:  # Not those of whichever row came first, or a compile would not be repeatable.
            instructions = "These instructions vary by row and are not tuned."
        predictor = dspy.Predict(signature.with_instructions(instructions) if instructions else signature)
        predictor.demos = list(self.own_demos if demos is None else demos)
        predictor.keeps_instructions = self.instructions is None
        return predictor

    def renewed(self, earlier: dspy.Predict | None) -> dspy.Predict:
        """A stand-in that reflects all that is known now, with whatever was tuned on an earlier one."""
        if earlier is None:
            return self.stand_in()
        untouched = self.source is not None and earlier.demos == self.source.demos
        predictor = self.stand_in(self.tuned_instructions(earlier), None if untouched else earlier.demos)
        predictor.lm, predictor.config = earlier.lm, earlier.config
        return predictor

    @property
    def own_demos(self) -> list[Any]:
        return self.source.demos if self.source and not self.keeps_demos else []

    def tuned_instructions(self, stand_in: dspy.Predict) -> str | None:
        """The instructions to send in place of the source's, if any."""
        tuned = instructions_of(stand_in.signature)
        return None if self.instructions in (None, tuned) else tuned


def base_name(node: str, inputs: Iterable[str], outputs: Iterable[str]) -> str:
    return f"{node}:{','.join(inputs)}->{','.join(outputs)}"


@functools.lru_cache(maxsize=1024)
def _base_name_in(node: str, signature: Signature) -> str:
    return base_name(node, signature.input_fields, signature.output_fields)


def instructions_of(signature: Signature) -> str:
    """`signature.instructions`, which DSPy works out anew on each read."""
    return _cleaned(signature.__doc__ or "")


_cleaned = functools.lru_cache(maxsize=1024)(inspect.cleandoc)


def name_slots(slots: list[Slot]) -> None:
    ties = Counter(slot.base for slot in slots)
    for slot in slots:
        slot.name = slot.base if ties[slot.base] == 1 else f"{slot.base}@{slot.holder}"


@functools.lru_cache(maxsize=256)
def field_types(signature: Signature) -> dict[str, str]:
    # Without module paths, which differ between a script and an import of it.
    bare = functools.partial(re.sub, r"<class '|'>|(?:\w+\.|<locals>\.)+(?=\w)", "")
    return {name: bare(repr(info.annotation)) for name, info in signature.fields.items()}
