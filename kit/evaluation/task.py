"""What an eval script defines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

    `lm` is anything that `kit.lm` takes, and `optimizer` anything that `kit.compile` takes. `checks` is as for
    `kit.evaluate`; the rest are options of `GraphProgram`.
    """

    graph: Any
    metric: "Metric | None" = None
    train: Split = None
    val: Split = None
    test: Split = None
    lm: Any = None
    optimizer: Any = "race"
    checks: "Checks | None" = None
    on_interrupt: Callable[[Any], Any] | None = None
    config: Any = None
    context: Any = None
    max_steps: int | None = None

    def split(self, name: str) -> list["dspy.Example"] | None:
        source = getattr(self, name)
        if isinstance(source, str):
            raise KitError(f"The task's {name} is a path. Read it with `kit.examples({source!r}, inputs=...)`.")
        if source is not None:
            setattr(self, name, source := list(source() if callable(source) else source))
        return source

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("on_interrupt", "config", "context", "max_steps")}
