"""A program's tunings at work in a run, whichever library makes the calls."""

import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import dspy

from kit import context
from kit.bridge.catalog import Catalog, ProgramMismatch
from kit.bridge.sites import CallSite, ObservedCall
from kit.bridge.tuning import Tuning
from kit.errors import Halt
from kit.private.langgraph.graphs import before_root_runs
from kit.private.langgraph.node_path import current_namespace, keep_caller, node_name

logger = logging.getLogger(__name__)

MOST_REMEMBERED = 2048


class Match(NamedTuple):
    site: CallSite | None
    tuning: Tuning | None = None
    drift: str | None = None


@dataclass
class Binding:
    """A tuning for each call site. Nothing changes it once it is made."""

    catalog: Catalog
    tunings: dict[str, Tuning]
    models: dict[str, dspy.BaseLM]  # The models that the tunings name, by call site.
    functions: dict[str, Any] | None = None  # What runs in each node, where several graphs share the catalog.
    indexes: dict[str, Any] = field(default_factory=dict)  # Their pools, ready to search, by call site.
    remembered: dict[Hashable, Match] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    def match(self, call: ObservedCall) -> Match:
        if site := self.catalog.match(call):
            tuning = self.tunings.get(site.name)
            return Match(site, *site.fit(tuning, call)) if tuning else Match(site)
        if lost := [site.name for site in self.catalog.displaced_by(call) if self.tunings.get(site.name)]:
            return Match(None, None, f"{call.base} is not in the program, which has for that node: {', '.join(lost)}.")
        self.warn_once(f"No row reached {call.base} during the compile, so it keeps its own prompt.")
        return Match(None)

    def model_for(self, site: CallSite) -> dspy.BaseLM | None:
        """The tuning's model. It gives way to one that answers at every call site, unless it was trained from that."""
        lm, everywhere = self.models.get(site.name), not context.current().lm_yields and context.current().lm
        return lm if not everywhere or getattr(lm, "trained_from", None) == everywhere.model else None

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", message)

    def sent_without_demos(self, node: str) -> None:
        message = f"A prompt in {node} was too long for the model with its demos, and was sent without them."
        self.fell_back("kit.without_demos", message)

    @functools.cached_property
    def needs_callers(self) -> bool:
        return any(site.needs_callers and self.tunings.get(site.name) for site in self.catalog.sites)

    def fell_back(self, tag: str, message: str) -> None:
        """Say that a call goes out with less than its tuning: once in the log, and on every trace."""
        self.warn_once(message)
        for mark in context.trace_markers:
            mark({tag: message})


@dataclass
class ActiveBinding:
    """A binding in one run. That of a tuned subgraph is active inside its parent's."""

    binding: Binding
    levels_above: int = 0
    outer: ActiveBinding | None = None
    recorder: Any = None
    callers: Any = None
    module_depth: int = field(default_factory=lambda: len(dspy.settings.caller_modules or ()))

    def with_outer(self) -> Iterator[ActiveBinding]:
        active: ActiveBinding | None = self
        while active:
            yield active
            active = active.outer

    def node(self) -> str:
        return node_name(current_namespace(), self.levels_above)

    def running_function(self) -> Any:
        return (self.binding.functions or self.binding.catalog.functions).get(self.node())

    def follow_callers(self) -> Self:
        from kit.bridge.holders import Callers  # Not at the top: serving needs it only for a tie.

        self.callers = Callers(self.running_function)
        return self

    def match(self, observe: Callable[[], ObservedCall], key: Hashable = None) -> Match:
        """The call's site and tuning. Calls with the same `key` match alike, unless more of one had to be examined."""
        binding = self.binding
        if (match := binding.remembered.get(key)) is None:
            match = binding.match(call := observe())
            if key and not self.recorder and not call.was_examined:
                if len(binding.remembered) >= MOST_REMEMBERED:
                    binding.remembered.clear()
                binding.remembered[key] = match
        if match.drift and context.current().row:
            raise Halt(ProgramMismatch(f"{match.drift} Compile the graph again, or undo the change."))
        if match.drift:
            mend = "It is sent as the source has it, with the tuning that still fits. Compile the graph again."
            binding.fell_back("kit.drift", f"{match.drift} {mend}")
        return match


@functools.cache
def follow_graphs_on_own_threads() -> None:
    before_root_runs(lambda metadata: keep_caller(metadata) if context.current().binding else None)


def active_binding(asks: Callable[[], str]) -> ActiveBinding | None:
    """That of the calling code. A raw thread inherits its row but no binding, which gives it away."""
    here = context.current()
    if here.binding is None and here.row and here.row.recorder:
        here.row.recorder.catalog.escaped.add(asks())
    return here.binding
