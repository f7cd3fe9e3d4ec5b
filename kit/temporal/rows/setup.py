"""Rebuilding the caller's program on a worker, and bringing back what a row showed about its call sites."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from kit import context
from kit.bridge.catalog import Catalog, FrozenCatalog
from kit.bridge.saved import SavedProgram, SavedSite
from kit.bridge.sites import CallSite
from kit.bridge.tuning import Tuning
from kit.errors import Halt, KitError
from kit.evaluation.program import GraphProgram
from kit.temporal.rows import models
from kit.values import digest

_LARGE = {"pool", "shortcut"}
_OPTIONS = ("max_steps", "row_timeout", "allow_effects", "max_turns")


def setup_of(program: GraphProgram) -> dict[str, Any]:
    """All that a row needs beside the worker's own task: the tunings, the models and the limits."""
    binding, frozen = program.binding(), isinstance(program.catalog, FrozenCatalog)
    options = {name: getattr(program.options, name) for name in _OPTIONS}
    return {
        "sites": [_entry(site, binding.tunings[site.name]) for site in program.sites],
        "large": {part.key: part.data for tuning in binding.tunings.values() for part in _large(tuning).values()},
        "graph_options": program.graph_options,
        "own_demos": [site.first_call and digest(site.own_demos) for site in program.sites],
        "hashes": program.catalog.node_hashes() if frozen else None,
        "models": {name: models.reference(lm) for name, lm in binding.models.items()},
        "lm": models.reference(dspy.settings.lm),
        "lm_everywhere": models.reference(context.current().lm),
        "flags": {name: getattr(context.current(), name) for name in ("lm_yields", "needs_seconds")},
        "adapter": type(dspy.settings.adapter).__name__,
        "options": options | {"real_tools": sorted(program.options.real_tools)},
    }


def key_of(setup: dict[str, Any]) -> str:
    """The call sites name their pools and shortcuts by a hash already."""
    return digest(setup | {"large": None})


class Setup:
    """The caller's program, on a worker."""

    def __init__(self, data: dict[str, Any], untuned: GraphProgram, served: Sequence[dspy.BaseLM]) -> None:
        if data["adapter"] != type(dspy.settings.adapter).__name__:
            raise Halt(KitError(f"It lacks the caller's {data['adapter']}. Configure the adapter in the script."))
        self.lm, self.lm_everywhere = (models.resolve(data[name], served) for name in ("lm", "lm_everywhere"))
        for tuning in (site["tuning"] for site in data["sites"]):
            tuning |= {name: data["large"][tuning[name]] for name in _LARGE & tuning.keys()}
        self.flags = data["flags"]
        self._saved = SavedProgram(
            nodes=data["hashes"] or {}, call_sites=data["sites"], graph_options=data["graph_options"]
        )
        self._own_demos, self._frozen = data["own_demos"], data["hashes"] is not None
        self._program = untuned.with_options(**data["options"])
        self._program.indexes = {}  # Its own, so that they go when it does.
        self._program.adopt(self._saved, {name: models.resolve(lm, served) for name, lm in data["models"].items()})

    def program(self) -> GraphProgram:
        """A copy for one row, whose catalog then holds what that row alone has shown."""
        program, sites = self._program.deepcopy(), [saved.site() for saved in self._saved.call_sites]
        for site, own_demos in zip(sites, self._own_demos, strict=True):
            site.seen_elsewhere = own_demos and functools.partial(_has_digest, own_demos)
        functions, hashes = program.catalog.functions, program.catalog.node_hashes()
        program.catalog = FrozenCatalog(functions, sites, hashes) if self._frozen else Catalog(functions, sites)
        return program


@dataclass
class Findings:
    visited: set[str]
    escaped: set[str]
    reached: list[dict[str, Any]]

    @classmethod
    def of(cls, catalog: Catalog) -> Findings:
        reached = [_entry(site, Tuning()) for site in (*catalog.sites, *catalog.late) if site.rows]
        return cls(catalog.visited, catalog.escaped, reached)

    def teach(self, catalog: Catalog, inputs: dict[str, Any]) -> list[CallSite]:
        """Note the findings as a local row would have. Returns the call sites that the catalog has yet to see."""
        catalog.visited |= self.visited
        catalog.escaped |= self.escaped
        known = {(site.base, site.holder): site for site in (*catalog.sites, *catalog.late)}
        unseen = []
        for found in (SavedSite.model_construct(**entry).site() for entry in self.reached):
            if site := known.get((found.base, found.holder)):
                site.rows.add(digest(inputs))
                site.merge(found)
            else:
                unseen.append(found)
        return unseen


def _has_digest(wanted: str, demos: list[Any]) -> bool:
    return digest(demos) == wanted


def _entry(site: CallSite, tuning: Tuning) -> dict[str, Any]:
    parts = tuning.model_dump(exclude_defaults=True, exclude=_LARGE)
    parts |= {name: part.key for name, part in _large(tuning).items()}
    return {"name": site.name, "library": site.library, "source": site.description(), "tuning": parts}


def _large(tuning: Tuning) -> dict[str, Any]:
    return {name: part for name in _LARGE if (part := getattr(tuning, name))}
