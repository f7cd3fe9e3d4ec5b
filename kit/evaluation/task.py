"""What an eval script defines."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kit import context
from kit.errors import KitError

if TYPE_CHECKING:
    import dspy

    from kit.evaluation.metric import Metric
    from kit.evaluation.runner import Checks

SPLITS = ("train", "val", "test")
Split = Iterable["dspy.Example"] | Callable[[], Iterable["dspy.Example"]] | None


@dataclass(kw_only=True)
class Task:
    """A graph with its metric and data. A split may be a function, so that a command reads only those it needs.

    `lm`, anything that `kit.lm` takes, becomes DSPy's default. `optimizer`, `models`, `goal`, `tolerance` and `protect`
    are as for `kit.compile`, and `checks` and `group_by` as for `kit.evaluate`. The rest are options of
    `GraphProgram`.
    """

    graph: Any
    metric: Metric | None = None
    train: Split = None
    val: Split = None
    test: Split = None
    data: Split = None  # Rows to cut into the splits that are not given.
    from_traces: bool | Mapping[str, Any] = False  # The same, from traces; a dict holds the options for them.
    lm: Any = None
    optimizer: Any = "race"
    models: Sequence[Any] = ()
    goal: str = "score"
    tolerance: float | None = None
    space: Mapping[str, Iterable[Any]] | None = None  # With it, `graph` is a function that takes these options.
    checks: Checks | None = None
    group_by: str | Collection[str] | None = None
    protect: str | Collection[str] = ()
    on_interrupt: Callable[[Any], Any] | None = None
    config: Any = None
    context: Any = None
    max_steps: int | None = None
    real_tools: Collection[str] = ()
    stand_ins: Mapping[str, Any] = field(default_factory=dict)
    allow_effects: bool = False
    row_timeout: float | None = None
    keep_personal_data: bool = False
    embedder: Any = None
    user: Any = None
    max_turns: int | None = None
    min_score: float | None = None  # This and the next two are limits for `kit check`.
    max_dollars_per_row: float | None = None
    max_tokens_per_row: float | None = None

    def __post_init__(self) -> None:
        if self.space:
            from kit.bridge.graph_builder import with_defaults

            self.graph = with_defaults(self.graph, self.space)

    def split(self, name: str) -> list[dspy.Example] | None:
        if getattr(self, name) is None and (self.data is not None or self.from_traces):
            self._fill_splits()
        return self._rows(name)

    def _fill_splits(self) -> None:
        from kit import progress
        from kit.evaluation.traces.splitting import fill_splits
        from kit.evaluation.traces.tasks import read_for

        rows = self._rows("data") or []
        if self.from_traces:
            progress.say(str(reading := read_for(self, {})))
            rows = [*rows, *reading.rows]
        vars(self).update(fill_splits(rows, {name: own for name in SPLITS if (own := self._rows(name)) is not None}))

    def _rows(self, name: str) -> list[dspy.Example] | None:
        source = getattr(self, name)
        if isinstance(source, str):
            raise KitError(f"The task's {name} is a path. Read it with `kit.examples({source!r}, inputs=...)`.")
        if source is not None:
            setattr(self, name, source := list(source() if callable(source) else source))
        return source

    @property
    def offered_models(self) -> list[dspy.BaseLM]:
        """The models that a saved program may name: `models`, then the one that answers at every call site."""
        from kit.evaluation.program import as_lms

        self.models = as_lms(self.models)
        return [*self.models, *filter(None, [context.current().lm])]

    @property
    def options(self) -> dict[str, Any]:
        """The options of `GraphProgram`. What the task leaves unset does not replace a program's own."""
        always = {name: getattr(self, name) for name in ("on_interrupt", "config", "context", "max_steps")}
        always |= {"user": self.user, "max_turns": self.max_turns, "embedder": self.embedder}
        return always | self.tool_options | ({"keep_personal_data": True} if self.keep_personal_data else {})

    @property
    def tool_options(self) -> dict[str, Any]:
        """The options that a replay takes too."""
        options = {name: getattr(self, name) or None for name in ("real_tools", "stand_ins", "allow_effects")}
        return {
            name: given for name, given in (options | {"row_timeout": self.row_timeout}).items() if given is not None
        }
