"""A call site: a place where a run calls a model. Each library's binder has its own kind."""

import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import dspy

from kit.bridge.tuning import Demo, Tuning

Signature = Any  # A subclass of dspy.Signature.


@dataclass
class ObservedCall(ABC):
    """One call, with the prompt that it is about to send."""

    library: ClassVar[str]

    node: str
    asks: str
    find_holder: Callable[[], str]
    by_shortcut: bool = field(default=False, kw_only=True)

    @property
    def base(self) -> str:
        return f"{self.node}:{self.asks}"

    @functools.cached_property
    def holder(self) -> str:
        """What holds or calls it. Finding that is slow, and only a tie or a new site needs it."""
        return self.find_holder()

    @property
    def was_examined(self) -> bool:
        """Whether matching it took more than its node, what it asks for and its instructions."""
        return not vars(self).keys().isdisjoint(("holder", "text"))

    @abstractmethod
    def new_site(self) -> CallSite: ...


@dataclass(eq=False, kw_only=True)
class CallSite(ABC):
    """Known by its node and what it asks for, with ties broken by its `holder`, and never by its prompt's text."""

    library: ClassVar[str]

    node: str
    holder: str
    instructions: str | None  # The source's, or None where they vary by row.

    # The rest is known only to this process.
    name: str = field(default="", compare=False)
    first_call: Any = field(default=None, compare=False)
    # On a worker, whether a call has the demos that the site's first one had, in the caller's process.
    seen_elsewhere: Callable[[list[Any]], bool] | None = field(default=None, compare=False)
    rows: set[str] = field(default_factory=set, compare=False)

    @property
    @abstractmethod
    def asks(self) -> str: ...

    @functools.cached_property
    def base(self) -> str:
        return f"{self.node}:{self.asks}"

    def afresh(self) -> Self:
        """A copy that no row has reached."""
        return replace(self, rows=set())

    def description(self) -> dict[str, Any]:
        """What is saved."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    @abstractmethod
    def learn(self, call: Any) -> None:
        """Note how a call differs from the earlier ones."""

    @abstractmethod
    def learn_row(self, row_key: str, row_inputs: Mapping[str, Any], call: Any) -> None:
        """Note what the graph makes of a row's columns on their way here."""

    def settle(self) -> None:  # noqa: B027
        """Draw conclusions from the rows so far, before a stand-in is made."""

    def continues(self, earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
        """Whether the inputs of a call hold the whole of an earlier one."""
        return False

    @property
    def needs_callers(self) -> bool:
        """Whether its calls can be told from others only by following every run that leads to them."""
        return False

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Note what another process has learnt of this site."""

    @classmethod
    @abstractmethod
    def choose(cls, candidates: list[Any], call: Any, node_edited: Callable[[], bool]) -> Self | None:
        """Which of the saved sites of its node that ask for the same thing makes this call."""

    @abstractmethod
    def fit(self, tuning: Tuning, call: Any) -> tuple[Tuning, str | None]:
        """The part of a saved tuning that still fits the call, and how the source has drifted, if it has."""

    @abstractmethod
    def signature(self) -> Signature:
        """The fields and instructions that optimizers see."""

    @abstractmethod
    def demo(self, example: Any) -> Demo | None:
        """An optimizer's demo as plain data, or None if it shows this site nothing."""

    @property
    def own_demos(self) -> list[Any]:
        """Those of the source that tuned demos would replace."""
        return []

    @abstractmethod
    def tuned_parts(self, text: str) -> dict[str, Any]:
        """What a tuning keeps of the instructions that an optimizer left on the stand-in."""

    @abstractmethod
    def full_instructions(self, tuning: Tuning) -> str:
        """The reverse."""

    def stand_in(self, tuning: Tuning) -> dspy.Predict:
        """The predictor that optimizers edit in this site's place."""
        signature = self.signature()
        # GEPA matches trace steps by signature; the tag keeps equal signatures in two nodes apart.
        signature = signature.with_updated_fields(next(iter(signature.output_fields)), kit_predictor=self.name)
        predictor = dspy.Predict(signature.with_instructions(self.full_instructions(tuning)))
        predictor.demos = list(self.own_demos if tuning.demos is None else map(dspy.Example, tuning.demos))
        predictor.config = dict(tuning.settings)
        predictor.pool, predictor.nearest, predictor.shortcut = tuning.pool, tuning.nearest, tuning.shortcut
        predictor.keeps_instructions = self.instructions is None
        return predictor


def name_sites(sites: list[CallSite]) -> None:
    ties = Counter(site.base for site in sites)
    for site in sites:
        site.name = site.base if ties[site.base] == 1 else f"{site.base}@{site.holder}"


def same_text(saved: str, now: str) -> bool:
    """Whether a saved text, whose secrets are masked, is this one."""
    return saved == now or bool(re.fullmatch(".+?".join(map(re.escape, saved.split("[REDACTED]"))), now, re.DOTALL))


def instructions_of(signature: Signature) -> str:
    """`signature.instructions`, which DSPy works out anew on each read."""
    return _cleaned(signature.__doc__ or "")


_cleaned = functools.lru_cache(maxsize=1024)(inspect.cleandoc)
