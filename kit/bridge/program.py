"""A program: a tuning for each call site of a graph, which optimizers edit through stand-in predictors."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Self

import dspy
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from kit.bridge import dspy_binder, langchain_binder
from kit.bridge.binding import Binding, follow_graphs_on_own_threads
from kit.bridge.catalog import Catalog, FrozenCatalog, ProgramMismatch
from kit.bridge.chat_site import is_row
from kit.bridge.saved import SavedProgram, SavedSite
from kit.bridge.sites import CallSite, instructions_of, name_sites
from kit.bridge.tuned import Tuned, tune, untune
from kit.bridge.tuning import ModelChoice, Tuning, plain_settings, without_personal_data
from kit.errors import KitError
from kit.files import write_atomically
from kit.private.langgraph.graphs import function_of, walk_nodes
from kit.private.predictors import mark_uncompiled


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """How a row runs. The manual's page on graphs says what each means."""

    on_interrupt: Callable[[Any], Any] | None = None
    config: RunnableConfig | None = None
    context: Any = None
    max_steps: int | None = None
    row_timeout: float | None = None
    real_tools: Collection[str] = ()
    stand_ins: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    allow_effects: bool = False
    keep_personal_data: bool = False
    embedder: Any = None
    user: Any = None
    max_turns: int | None = None
    start: Any = None  # Checkpoints to carry on from, in a replay.

    def __post_init__(self) -> None:
        for name in ("max_steps", "row_timeout"):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
                raise KitError(f"`{name}` must be a number above zero, not {value!r}.")
        if self.max_turns is not None and (type(self.max_turns) is not int or self.max_turns < 1):
            raise KitError(f"`max_turns` must be a whole number of at least 1, not {self.max_turns!r}.")
        if isinstance(self.user, dspy.BaseLM) or not (
            self.user is None or callable(self.user) or isinstance(self.user, str)
        ):
            forms = "a column's name, a function of (example, messages) or kit.simulated_user(lm)"
            raise KitError(f"`user` must be {forms}, not {self.user!r:.80}.")

    def updated(self, **options: Any) -> RunOptions:
        """Those that are None stay as they are."""
        if unknown := sorted(options.keys() - vars(self).keys()):
            raise TypeError(
                f"There is no option {unknown[0]!r}. A row's options are: {', '.join(list(vars(self))[:-1])}."
            )
        return dataclasses.replace(self, **{name: value for name, value in options.items() if value is not None})


class Program(dspy.Module):
    """Neither the graph nor its objects are changed."""

    def __init__(self, graph: Any, **options: Any) -> None:
        super().__init__()
        dspy_binder.install()
        langchain_binder.install()
        follow_graphs_on_own_threads()
        self.options = RunOptions().updated(**options)
        self.builder: Any = None  # For a function that builds the graph.
        self.graph_options: dict[str, Any] = {}  # What that function is given.
        self.space: dict[str, list[Any]] = {}  # The values that a compile is trying for them.
        if inspect.isroutine(graph) or isinstance(graph, functools.partial):
            from kit.bridge.graph_builder import GraphBuilder

            self.builder = GraphBuilder(graph, _as_graph)
        given = None if self.builder else (graph, _as_graph(graph))
        self._build: Any = self.builder or (lambda graph_options: given)  # Optimizers walk attributes.
        self.catalog = Catalog({} if self.builder and self.builder.needs() else self._functions())
        self.stand_ins: dict[str, dspy.Predict] = {}
        self.made_by: dict[str, Any] | None = None
        self._tunings: dict[str, tuple[list[Any], Tuning]] = {}
        self.indexes: dict[int, Any] = {}  # By the id of their pool, which they keep alive. Copies share them.
        if isinstance(graph, Tuned):
            self.indexes = {id(index.pool): index for index in graph.kit_binding.indexes.values()}
            self.adopt(graph.kit_program, graph.kit_binding.models)

    @property
    def source(self) -> Pregel:
        """The graph as its author wrote it."""
        return self._build(self.graph_options)[1]

    def input_types(self) -> Any:
        """What declares the types of a row's inputs."""
        subject, graph = self._build(self.graph_options)
        return subject if isinstance(subject, dspy.Module) else graph

    @property
    def sites(self) -> list[CallSite]:
        return [site for site in self.catalog.sites if site.name in self.stand_ins]

    @property
    def nodes(self) -> list[str]:
        return [path for path in self.catalog.functions if START not in path]

    @property
    def state_keys(self) -> list[str]:
        """The keys that the graph declares. A functional graph, or one whose state is a plain dict, has none."""
        return [key for key in self.source.stream_channels_list if not key.startswith("__")]

    def binding(self) -> Binding:
        """The tunings as the stand-ins have them now. Rows, files and tuned graphs all take theirs from here."""
        models = {name: stand_in.lm for name, stand_in in self.stand_ins.items() if getattr(stand_in, "lm", None)}
        tunings = {site.name: self._tuning(site) for site in self.sites}
        indexes = {name: self._index(tuning) for name, tuning in tunings.items() if tuning.pool}
        return Binding(self.catalog, tunings, models, self._functions() if self.space else None, indexes)

    def embedder_named(self, name: str) -> Any:
        """The embedder of a saved pool. Models are made above the bridge."""
        raise KitError("A program with a pool needs its embedder. Load it with `kit.load`.")

    def _index(self, tuning: Tuning) -> Any:
        from kit.bridge.nearest.index import opened  # Not at the top: only a pool needs it.

        if tuning.pool and id(tuning.pool) not in self.indexes:
            self.indexes[id(tuning.pool)] = opened(
                tuning.pool, tuning.shortcut, self.embedder_named(tuning.pool.embedder)
            )
        return self.indexes[id(tuning.pool)]

    def saved(self) -> SavedProgram:
        if self._has_other_forward():
            raise KitError(
                "The optimizer replaced this program's `forward`, as KNNFewShot does, and code cannot be saved or "
                "served. Call the program itself, or compile with another optimizer."
            )
        tunings, hashes = self.binding().tunings, self.catalog.node_hashes()
        sites = [SavedSite.of(site, tunings[site.name]) for site in self.sites]
        saved = SavedProgram(
            nodes=dict.fromkeys(self.nodes) | hashes, call_sites=sites, graph_options=self.graph_options
        )
        if self.made_by and self.made_by.get("fingerprint") == saved.fingerprint():  # Else it was edited since.
            saved.made_by = self.made_by
        return saved

    @property
    def graph(self) -> Pregel:
        """The graph with the tunings that the program has now."""
        saved = self.saved()
        binding = dataclasses.replace(self.binding(), catalog=self._frozen(saved))
        return tune(self.source, binding, saved, self.options.config, self.options.context)

    def save(self, path: str | Path) -> None:
        self.named_parameters()
        write_atomically(path, self.saved().text())

    def load(self, path: str | Path, models: Iterable[dspy.BaseLM] = ()) -> Self:
        """`models` supplies those that the program names and that a name alone cannot rebuild."""
        saved = self._read(path)
        if not self.builder and saved.graph_options != self.graph_options:
            raise ProgramMismatch(
                f"{path} was compiled for the graph's options {saved.graph_options}. "
                "Give the function that builds the graph, in place of the graph that it returns."
            )
        paths = self.built_with(saved.graph_options)._functions()
        nodes = [path for path in paths if START not in path]
        tuned = [f"{site.source['node']}/" for site in saved.call_sites if site.tuning]
        lost = [node for node in saved.nodes if node not in paths and any(t.startswith(f"{node}/") for t in tuned)]
        if lost:
            mend = "Load it with the graph that it was compiled from, or compile again."
            raise ProgramMismatch(
                f"{path} tunes the node {lost[0]!r}, but the graph's nodes are: {', '.join(nodes)}. {mend}"
            )
        offered = [*self._stored_models(saved, path), *models, *filter(None, [dspy.settings.lm])]
        offered += self._hub_models(saved)
        self.adopt(saved, {s.name: s.tuning.model.model(offered) for s in saved.call_sites if s.tuning.model})
        return self

    def take_on(self, sites: Iterable[CallSite], prepare: Callable[[Any], object] = bool) -> None:
        """Give a stand-in to these sites and any others seen so far. Each keeps what was tuned on its earlier one."""
        catalog = self.catalog
        earlier = {site: (self.stand_ins[site.name], self._tuning(site)) for site in self.sites}
        late = sorted(catalog.late, key=lambda site: (site.base, site.holder))
        catalog.sites, catalog.late = list(dict.fromkeys([*catalog.sites, *sites, *late])), []
        name_sites(catalog.sites)
        self.stand_ins, self._tunings = {}, {}
        for site in catalog.sites:
            site.settle()
            prepare(site)
            was, tuning = earlier.get(site, (None, Tuning()))
            self._stand_in(
                site,
                tuning.model_copy(update={} if site.instructions is not None else {"instructions": None}),
                was and was.lm,
            )

    def named_parameters(self) -> list[tuple[str, dspy.Predict]]:
        if not self.stand_ins:
            raise KitError("The graph's call sites are not known yet. Call `program.discover(examples)` first.")
        return list(self.stand_ins.items())

    def map_named_predictors(self, func: Callable[[dspy.Predict], dspy.Predict]) -> Self:
        self.stand_ins = {name: func(predictor) for name, predictor in self.named_parameters()}
        return self

    def with_options(self, **options: Any) -> Self:
        """A copy with other arguments of the constructor; those that are None stay as they are."""
        twin = self.deepcopy()
        twin.options = self.options.updated(**options)
        return twin

    def built_with(self, graph_options: Mapping[str, Any]) -> Self:
        """A copy on the graph that these options build. It shares all of this program's call sites."""
        twin = self.deepcopy()
        twin.graph_options = dict(graph_options)
        twin.input_types()  # Options that build no graph are refused here, and not in a row.
        return twin

    def narrowed(self) -> Self:
        """A copy that knows only the nodes of its own graph, once its options are chosen."""
        twin, functions, shared = self.deepcopy(), self._functions(), self.catalog

        def own(sites: list[CallSite]) -> list[CallSite]:
            return [site for site in sites if not site.node or site.node.partition("/")[0] in functions]

        twin.space, twin.catalog = {}, Catalog(functions, own(shared.sites), own(shared.late))
        twin.catalog.visited, twin.catalog.escaped = shared.visited, shared.escaped
        twin.stand_ins = {site.name: twin.stand_ins[site.name] for site in twin.sites}
        return twin

    def reopened(self) -> Self:
        """A copy to compile, with its own record of the call sites and of the rows that reach them."""
        twin = self.deepcopy()
        twin.catalog = Catalog(self.catalog.functions, (site.afresh() for site in self.sites))
        mark_uncompiled(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        if "forward" in vars(twin) and not self._has_other_forward():
            del twin.forward
        twin.stand_ins, twin._tunings = {}, dict(self._tunings)
        for name, stand_in in self.stand_ins.items():
            twin.stand_ins[name] = own = copy.copy(stand_in)
            own.demos, own.config = list(stand_in.demos), dict(stand_in.config)
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.stand_ins)})"

    def _read(self, path: str | Path) -> SavedProgram:
        return SavedProgram.read(path)

    def _functions(self) -> dict[str, Any]:
        return {path: function_of(node) for path, node in walk_nodes(self.source)}

    def _has_other_forward(self) -> bool:
        """GEPA puts one there too, which only watches and is bound to the program that it was put on."""
        own = vars(self).get("forward")
        return own is not None and not own.__module__.startswith(("kit.", "dspy.teleprompt.bootstrap_trace"))

    def _hub_models(self, saved: SavedProgram) -> list[dspy.BaseLM]:
        """The local models that it names by their ids on the hub."""
        return []

    def _stored_models(self, saved: SavedProgram, path: str | Path) -> list[dspy.BaseLM]:
        """Those whose weights were saved with the program."""
        return []

    def _tuning(self, site: CallSite) -> Tuning:
        state, (earlier, tuning) = self._state(site), self._tunings.get(site.name, ([], None))
        if tuning is None or len(state) != len(earlier) or not all(map(operator.is_, state, earlier, strict=True)):
            tuning = tuning_of(site, self.stand_ins[site.name], self.options.keep_personal_data)
            self._tunings[site.name] = state, tuning
        return tuning

    def _state(self, site: CallSite) -> list[Any]:
        """The objects that a tuning is made from. While they are the very same, so is the tuning."""
        stand_in = self.stand_ins[site.name]
        if type(stand_in) is not dspy.Predict or getattr(stand_in, "fields", None):
            raise KitError(f"The optimizer gave {site.name} more than a program can hold. Choose another optimizer.")
        mappings: list[Any] = [stand_in.config, stand_in.lm.kwargs if stand_in.lm else {}, *stand_in.demos]
        items = (part for mapping in mappings for item in mapping.items() for part in item)
        return [stand_in.signature.__doc__, stand_in.lm, site.instructions, *_pooled(stand_in).values(), *items]

    def _stand_in(self, site: CallSite, tuning: Tuning, lm: dspy.BaseLM | None) -> None:
        self.stand_ins[site.name] = site.stand_in(tuning)
        self.stand_ins[site.name].lm = lm
        if self.options.user is not None:
            self.stand_ins[site.name].labelled_demo = _no_labelled_demo
        self._tunings[site.name] = self._state(site), tuning  # Not made anew, so that it stays as it was tested.

    def adopt(self, saved: SavedProgram, models: Mapping[str, dspy.BaseLM]) -> None:
        self.graph_options = saved.graph_options
        if self.builder:
            self.catalog = Catalog(self._functions())
        self.catalog, self.made_by, self.stand_ins, self._tunings = self._frozen(saved), saved.made_by, {}, {}
        for site, kept in zip(self.catalog.sites, saved.call_sites, strict=True):
            self._stand_in(site, kept.tuning, models.get(site.name))
        self.binding()  # Checks the embedders now, not in the first call.

    def _frozen(self, saved: SavedProgram) -> FrozenCatalog:
        hashes = {node: source for node, source in saved.nodes.items() if source is not None}
        return FrozenCatalog(self.catalog.functions, (site.site() for site in saved.call_sites), hashes)


def tuning_of(site: CallSite, stand_in: dspy.Predict, keep_personal_data: bool) -> Tuning:
    """What an optimizer has done to a stand-in, converted and masked before any row runs with it."""
    wording, demos = site.tuned_parts(instructions_of(stand_in.signature)), None
    given = stand_in.demos
    if getattr(stand_in, "labelled_demo", None) is _no_labelled_demo:
        given = [demo for demo in given if demo in site.own_demos or not is_row(demo)]
    if len(given) != len(site.own_demos) or not all(map(_same_demo, given, site.own_demos, strict=True)):
        demos = [demo for demo in map(site.demo, given) if demo]
        demos = demos if demos or site.own_demos else None
    if not keep_personal_data and (wording or demos):
        keep = source_text(site)
        wording = {name: part and without_personal_data(part, keep) for name, part in wording.items()}
        demos = demos and [without_personal_data(demo, keep) for demo in demos]
    model = ModelChoice.of(stand_in.lm) if stand_in.lm else None
    settings = plain_settings(stand_in.config, site.name)
    return Tuning(**wording, demos=demos, settings=settings, model=model, **_pooled(stand_in))


def source_text(site: CallSite) -> str:
    """What the author wrote at a call site. Personal data that occurs there is not replaced."""
    return str([*site.description().values(), *(info.json_schema_extra for info in site.signature().fields.values())])


def _pooled(stand_in: dspy.Predict) -> dict[str, Any]:
    parts = {name: value for name in ("nearest", "shortcut") if (value := getattr(stand_in, name, None))}
    return parts and parts | {"pool": stand_in.pool}


def _no_labelled_demo(example: dspy.Example) -> None:
    """A conversation's label says how it should end, which is no reply to its opening."""


def _same_demo(one: Any, other: Any) -> bool:
    return one is other or repr(dict(one.items())) == repr(dict(other.items()))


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
        result = subject(**inputs)
        return dict(result.items()) if hasattr(result, "items") else {"output": result}

    state: Any = dict
    builder: Any = StateGraph(state)
    return builder.add_node(module).add_edge(START, "module").compile()
