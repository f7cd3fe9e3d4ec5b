"""Rebuilding the caller's program on a worker, and bringing back what a row showed about its predictors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from kit.bridge.catalog import Catalog, FrozenCatalog
from kit.bridge.program import GraphProgram
from kit.bridge.slots import Sighting, Slot, field_types, instructions_of
from kit.errors import Halt, KitError
from kit.evaluation.rows import digest
from kit.temporal.payloads import portable
from kit.temporal.rows import models

_SLOT_FIELDS = ("name", "node", "inputs", "outputs", "holder", "instructions", "types", "rebuilt", "keeps_demos")


def setup_of(program: GraphProgram) -> dict[str, Any]:
    """All that a row needs beside the worker's own task: the prompts, the models and the limits."""
    binding = program.binding
    frozen = isinstance(binding.catalog, FrozenCatalog)
    return {
        "slots": [(_fields(slot), digest(slot.source.demos) if slot.source else None) for slot, _ in program.slots],
        "prompts": [
            (instructions_of(p.signature), portable(list(p.demos)), portable(p.config), models.reference(p.lm))
            for _, p in program.slots
        ],
        "sources": binding.catalog.sources(binding.functions) if frozen else None,
        "lm": models.reference(dspy.settings.lm),
        "adapter": type(dspy.settings.adapter).__name__,
        "options": {"max_steps": program.options.max_steps, "allow_effects": program.options.allow_effects},
    }


class Setup:
    """The caller's program, on a worker."""

    def __init__(self, data: dict[str, Any], untuned: GraphProgram, served: Sequence[dspy.BaseLM]) -> None:
        if data["adapter"] != type(dspy.settings.adapter).__name__:
            raise Halt(KitError(f"It lacks the caller's {data['adapter']}. Configure the adapter in the script."))
        self.lm = models.resolve(data["lm"], served)
        self._slots, self._sources = data["slots"], data["sources"]
        self._untuned = untuned.with_options(**data["options"])
        self._stand_ins = {}
        for slot, (instructions, demos, config, lm) in zip(self._fresh_slots(), data["prompts"], strict=True):
            self._stand_ins[slot.name] = stand_in = slot.stand_in(instructions, demos)
            stand_in.config, stand_in.lm = config, models.resolve(lm, served)

    def program(self) -> GraphProgram:
        """A copy for one row, whose catalog then holds what that row alone has shown."""
        program, slots = self._untuned.deepcopy(), self._fresh_slots()
        binding = program.binding
        binding.stand_ins = self._stand_ins
        frozen = self._sources is not None
        binding.catalog = FrozenCatalog(slots, self._sources, binding.functions) if frozen else Catalog(slots)
        return program

    def _fresh_slots(self) -> list[Slot]:
        return [_SeenElsewhere(**fields, first_demos=first_demos) for fields, first_demos in self._slots]


@dataclass(eq=False)
class _SeenElsewhere(Slot):
    """A slot whose first call was in the caller's process, so a call here is compared with the record of that one."""

    first_demos: str | None = None

    def learn(self, sighting: Sighting) -> None:
        if self.source is None and self.first_demos is not None:
            self.source = sighting
            if field_types(sighting.signature) != self.types:
                self.types = None
            self.rebuilt |= self.types is None or sighting.instructions != self.instructions
            self.keeps_demos |= digest(sighting.demos) != self.first_demos
        super().learn(sighting)


@dataclass
class Findings:
    visited: set[str]
    escaped: set[str]
    reached: list[dict[str, Any]]

    @classmethod
    def of(cls, catalog: Catalog) -> "Findings":
        reached = [_fields(slot) for slot in (*catalog.slots, *catalog.late) if slot.rows]
        return cls(catalog.visited, catalog.escaped, reached)

    def teach(self, catalog: Catalog, inputs: dict[str, Any]) -> list[Slot]:
        """Note the findings as a local row would have. Returns the predictors that the catalog has yet to see."""
        catalog.visited |= self.visited
        catalog.escaped |= self.escaped
        known = {(slot.base, slot.holder): slot for slot in (*catalog.slots, *catalog.late)}
        unseen = []
        for found in (Slot(**fields) for fields in self.reached):
            if (slot := known.get((found.base, found.holder))) is None:
                unseen.append(found)
                continue
            slot.rows.add(hash(repr(inputs)))
            varies = {name: None for name in ("instructions", "types") if getattr(found, name) != getattr(slot, name)}
            vars(slot).update(varies)
            slot.rebuilt |= found.rebuilt
            slot.keeps_demos |= found.keeps_demos
        return unseen


def _fields(slot: Slot) -> dict[str, Any]:
    return {name: getattr(slot, name) for name in _SLOT_FIELDS}
