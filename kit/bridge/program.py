"""A LangGraph graph as a DSPy program."""

import copy
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import dspy
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from kit import context
from kit.bridge.binding import Binding, install
from kit.bridge.catalog import Catalog, FrozenCatalog, ProgramMismatch, source_hash
from kit.bridge.discovery import THREAD_MEND, nothing_found, sight
from kit.bridge.run import Run, RunOptions
from kit.bridge.saved import SavedPredictor, SavedProgram
from kit.bridge.slots import Slot, name_slots
from kit.bridge.tuned import Tuned, tune, untune
from kit.errors import Halt, KitError, halts_as_errors
from kit.files import write_atomically
from kit.models.budget import BudgetExceeded
from kit.models.retries import with_retries
from kit.private.dspy.predictors import mark_uncompiled
from kit.private.langgraph.graphs import function_of, needs_event_loop, walk_nodes

logger = logging.getLogger(__name__)


class GraphProgram(dspy.Module):
    """Runs a graph with this program's prompts in place of its own. Neither the graph nor its objects are changed.

    `on_interrupt(request)` answers a pause. `config` and `context` go to every run; `context` may be a function of
    the row's inputs. `max_steps` caps a row, and `allow_effects` lets `once` and `approve` tools really run.
    """

    runs_a_graph = True  # For tracing, which must not import this module.

    def __init__(
        self,
        graph: Any,
        *,
        on_interrupt: Callable[[Any], Any] | None = None,
        config: RunnableConfig | None = None,
        context: Any = None,
        max_steps: int | None = None,
        allow_effects: bool = False,
        real_tools: Collection[str] = (),
        stand_ins: Mapping[str, Any] | None = None,
        row_timeout: float | None = None,
        keep_personal_data: bool = False,
    ) -> None:
        super().__init__()
        install()
        self.source = _as_graph(graph)
        self.options = RunOptions(
            on_interrupt,
            config,
            context,
            max_steps,
            allow_effects,
            real_tools,
            stand_ins or {},
            row_timeout,
            keep_personal_data,
        )
        self.binding = Binding(Catalog(), {}, {path: function_of(node) for path, node in walk_nodes(self.source)})
        self.is_async = needs_event_loop(self.source)
        if isinstance(graph, Tuned):
            self._adopt(graph.kit_program)

    def discover(self, examples: Iterable[dspy.Example], *, workers: int = 8) -> Self:
        """Run the examples, and take on every predictor that they or any earlier call reached."""
        rows = list(examples)
        with _mendable():
            errors = self.explore(rows, workers)
        if not self.binding.stand_ins:
            raise nothing_found(len(rows), errors, self.binding.catalog.escaped)
        for fields in sorted(self.binding.catalog.escaped):
            logger.warning("The predictor %s ran in a raw thread and is not being tuned. %s", fields, THREAD_MEND)
        return self

    def explore(self, examples: list[dspy.Example], workers: int) -> list[Exception]:
        """`discover` for one batch of several: it may find nothing, and returns the errors of its rows."""
        catalog = self.binding.catalog
        tuned = {slot: self.binding.stand_ins.get(slot.name) for slot in catalog.slots}
        with catalog.discovering():
            reached, errors = sight(self._start, examples, self.is_async, workers)
        late = sorted(catalog.late, key=lambda slot: (slot.base, slot.holder))
        catalog.slots, catalog.late = list(dict.fromkeys([*catalog.slots, *reached, *late])), []
        name_slots(catalog.slots)
        self.binding.stand_ins = {slot.name: slot.renewed(tuned.get(slot)) for slot in catalog.slots}
        return errors

    def forward(self, **inputs: Any) -> dspy.Prediction:
        def attempt() -> dspy.Prediction:
            with self._traced(inputs) as run:
                return run.finish(self.is_async)

        with _mendable():
            return (context.current().row_gate or with_retries)(attempt)

    async def aforward(self, **inputs: Any) -> dspy.Prediction:
        with _mendable(), self._traced(inputs) as run:
            return await run.afinish()

    @property
    def graph(self) -> Pregel:
        """The graph with the prompts that the program has now."""
        saved = self.saved()
        return tune(self.source, self._bind(saved, self.deepcopy().binding.stand_ins), saved, saved.fingerprint())

    @property
    def slots(self) -> list[tuple[Slot, dspy.Predict]]:
        stand_ins = self.binding.stand_ins
        return [(slot, stand_ins[slot.name]) for slot in self.binding.catalog.slots if slot.name in stand_ins]

    @property
    def state_keys(self) -> list[str]:
        """The keys that the graph declares. A functional graph, or one whose state is a plain dict, has none."""
        return [key for key in self.source.stream_channels_list if not key.startswith("__")]

    def saved(self) -> SavedProgram:
        return SavedProgram(
            nodes=[path for path in self.binding.functions if START not in path],
            node_sources=self.binding.catalog.sources(self.binding.functions),
            predictors=[SavedPredictor.of(slot, stand_in) for slot, stand_in in self.slots],
        )

    def graph_hash(self) -> str:
        """A hash of the nodes' names and source."""
        sources = [(path, source_hash(function)) for path, function in self.binding.functions.items()]
        return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]

    def save(self, path: str | Path) -> None:
        self.named_parameters()
        write_atomically(path, self.saved().text())

    def load(self, path: str | Path) -> Self:
        saved = SavedProgram.read(path)
        nodes = self.saved().nodes
        differences = [f"the graph has no node {node!r}" for node in saved.nodes if node not in nodes]
        differences += [f"the graph has a new node {node!r}" for node in nodes if node not in saved.nodes]
        if differences:
            mend = "Load it with the graph that it was compiled from, or compile again."
            raise ProgramMismatch(f"{path} does not fit: {'; '.join(differences)}. {mend}")
        self._adopt(saved)
        return self

    def named_parameters(self) -> list[tuple[str, dspy.Predict]]:
        if not self.binding.stand_ins:
            raise KitError("The graph's predictors are not known yet. Call `program.discover(examples)` first.")
        return list(self.binding.stand_ins.items())

    def map_named_predictors(self, func: Callable[[dspy.Predict], dspy.Predict]) -> Self:
        self.binding.stand_ins = {name: func(predictor) for name, predictor in self.named_parameters()}
        return self

    def with_options(self, **options: Any) -> Self:
        """A copy with other arguments of the constructor; those that are None stay as they are."""
        twin = self.deepcopy()
        twin.options = dataclasses.replace(self.options, **{k: v for k, v in options.items() if v is not None})
        return twin

    def reopened(self) -> Self:
        """A copy to compile, with its own record of the predictors and of the rows that reach them."""
        twin = self.deepcopy()
        twin.binding.catalog = Catalog(dataclasses.replace(slot, rows=set()) for slot, _ in self.slots)
        mark_uncompiled(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin.__dict__.pop("forward", None)  # GEPA leaves one there, bound to the original.
        twin.binding = dataclasses.replace(self.binding, stand_ins={})
        for name, stand_in in self.binding.stand_ins.items():
            twin.binding.stand_ins[name] = own = copy.copy(stand_in)
            own.demos, own.config = list(stand_in.demos), dict(stand_in.config)
        return twin

    def __repr__(self) -> str:
        return f"GraphProgram({', '.join(self.binding.stand_ins)})"

    def _start(self, inputs: dict[str, Any]) -> Run:
        return Run(self.source, self.binding, self.options, inputs)

    @contextmanager
    def _traced(self, inputs: dict[str, Any]) -> Iterator[Run]:
        """Report the run's calls to the optimizer as calls of the stand-ins, which are the predictors it knows."""
        run, stand_ins = self._start(inputs), self.binding.stand_ins
        try:
            yield run
        except dspy.AdapterParseError as error:
            if run.journal.unparsed and run.journal.unparsed.name in stand_ins:
                error.signature = stand_ins[run.journal.unparsed.name].signature
            raise
        finally:
            run.outcome.program = self
            if (trace := dspy.settings.trace) is not None:
                trace += [(stand_ins[c.name], c.inputs, c.outputs) for c in run.outcome.calls if c.name in stand_ins]
                del trace[: max(0, len(trace) - dspy.settings.max_trace_size)]

    def _adopt(self, saved: SavedProgram) -> None:
        self.binding = self._bind(saved, {})
        for slot, predictor in zip(self.binding.catalog.slots, saved.predictors, strict=True):
            demos = [dspy.Example(demo) for demo in predictor.demos]
            self.binding.stand_ins[slot.name] = slot.stand_in(predictor.instructions, demos)

    def _bind(self, saved: SavedProgram, stand_ins: dict[str, dspy.Predict]) -> Binding:
        slots = [predictor.slot() for predictor in saved.predictors]
        functions = self.binding.functions
        return Binding(FrozenCatalog(slots, saved.node_sources, functions), stand_ins, functions)


def load(path: str | Path, graph: Any, **options: Any) -> GraphProgram:
    """The program saved at `path`, for `graph`. `options` are those of `GraphProgram`."""
    return GraphProgram(graph, **options).load(path)


def as_program(subject: Any, **options: Any) -> GraphProgram:
    """A program of the caller's own, from a graph, a DSPy module or a program."""
    return (subject if isinstance(subject, GraphProgram) else GraphProgram(subject)).with_options(**options)


def _as_graph(subject: Any) -> Pregel:
    if isinstance(subject, Tuned):
        return untune(subject)
    if isinstance(subject, Pregel):
        return subject
    if isinstance(subject, StateGraph):
        raise KitError("This StateGraph is not compiled yet. Give the graph that `builder.compile()` returns.")
    if not isinstance(subject, dspy.Module):
        raise KitError(f"Expected a compiled LangGraph graph or a DSPy module, not {type(subject).__name__}.")

    def module(inputs: Any) -> dict[str, Any]:
        return dict(subject(**inputs).items())

    state: Any = dict
    builder: Any = StateGraph(state)
    return builder.add_node(module).add_edge(START, "module").compile()


@contextmanager
def _mendable() -> Iterator[None]:
    """Outside an evaluation or a compile, nothing above would catch a `Halt` but a budget's own block."""
    try:
        yield
    except Halt as halt:
        if context.current().supervision or isinstance(halt.error, BudgetExceeded):
            raise
        with halts_as_errors():
            raise
