"""A candidate: one prompt for each predictor, and the scores that it has earned so far."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import dspy

from kit.errors import KitError
from kit.evaluation import wording
from kit.evaluation.rows import Row
from kit.optimize.race.coverage import Demo
from kit.optimize.race.pooling import Pooled
from kit.optimize.race.shortcuts import Trained
from kit.values import digest


@dataclass(frozen=True)
class Prompt:
    """A change to one predictor. Its demos follow the author's own, and with no instructions it keeps the author's."""

    demos: tuple[Demo, ...] = ()
    instructions: str = ""
    drops_own_demos: bool = False
    pooled: Pooled | None = None  # For the two below.
    nearest: int = 0
    shortcut: Trained | None = None
    model: dspy.BaseLM | None = None

    @cached_property
    def worked(self) -> int:
        return sum(demo.worked for demo in self.demos)

    @cached_property
    def demos_size(self) -> int:
        return sum(demo.size for demo in self.demos)

    def __str__(self) -> str:
        """In words for the user: it names the candidate in progress bars, traces and plots."""
        counts = {"passing runs": self.worked, "labels": len(self.demos) - self.worked}
        parts = [f"{wording.count(count, 'demo')} from {kind}" for kind, count in counts.items() if count]
        parts += [f"the {self.nearest} nearest demos"] * bool(self.nearest)
        parts += [f"a shortcut for {self.shortcut.share:.0%} of calls"] if self.shortcut else []
        parts += ["new instructions"] * bool(self.instructions) + ["your demos dropped"] * self.drops_own_demos
        return " + ".join([*([self.model.model] if self.model else []), *parts]) or "no change"


def describe(prompts: Mapping[str, object], changed: str | None = None) -> str:
    """A candidate's name, from what it does at each call site. The `changed` one is always named, and comes first."""
    nodes = Counter(name.partition(":")[0] for name in prompts)
    sites: dict[tuple[bool, str], list[str]] = {}
    for name, prompt in prompts.items():
        node = name.partition(":")[0]
        sites.setdefault((name != changed, str(prompt)), []).append(node if nodes[node] == 1 else name)
    groups = sorted(sites.items(), key=lambda group: (group[0][0], len(group[1])))
    (_, commonest), most = groups.pop()
    if not groups:
        return commonest
    named = [f"{', '.join(names)}: {text}" for (_, text), names in groups]
    return "; ".join([*named, f"{'elsewhere' if most[1:] else most[0]}: {commonest}"])


@dataclass(eq=False)
class Candidate:
    name: str
    prompts: dict[str, Prompt]
    scores: list[float] = field(default_factory=list)  # Every candidate takes the validation rows in one order.
    rows: list[Row] = field(default_factory=list)
    progress: list[tuple[int, int, float]] = field(default_factory=list)  # Round, rows seen, mean score.
    training_scores: dict[Demo, float] = field(default_factory=dict)  # From checks that ran out of validation rows.
    options: dict[str, Any] = field(default_factory=dict)  # Of the function that builds the graph, if they are raced.

    @property
    def key(self) -> tuple[Any, ...]:
        """The same for candidates that are the same program."""
        return (*self.prompts.values(), repr(self.options))

    def program(self, student: dspy.Module) -> dspy.Module:
        return with_prompts(student.built_with(self.options) if self.options else student, self.prompts)

    @property
    def score(self) -> float:
        return fmean(self.scores)

    def lead_over(self, other: Candidate) -> float:
        """The total score gained on the rows that both have run."""
        return round(sum(self.gaps_to(other)), 9)

    def gaps_to(self, other: Candidate) -> list[float]:
        return [mine - theirs for mine, theirs in zip(self.scores, other.scores, strict=False)]

    def all_gaps_to(self, other: Candidate) -> list[float]:
        theirs = other.training_scores
        return self.gaps_to(other) + [mine - theirs[row] for row, mine in self.training_scores.items() if row in theirs]


def with_prompts(program: dspy.Module, prompts: Mapping[str, Prompt]) -> dspy.Module:
    tuned = copy_of(program)
    for name, predictor in tuned.named_predictors():
        prompt = prompts.get(name, Prompt())
        if prompt.demos or prompt.drops_own_demos:
            own = [] if prompt.drops_own_demos else predictor.demos
            shown = {_inputs_key(demo, predictor) for demo in own}
            added = [
                demo.example for demo in prompt.demos if not own or _inputs_key(demo.example, predictor) not in shown
            ]
            predictor.demos = [*own, *(example.copy() for example in added)]
        if prompt.pooled:
            predictor.pool, predictor.nearest = prompt.pooled.pool, prompt.nearest
            predictor.shortcut = prompt.shortcut and prompt.shortcut.shortcut
        if prompt.model:
            predictor.lm = prompt.model
        if prompt.instructions:
            predictor.signature = predictor.signature.with_instructions(prompt.instructions)
    return tuned


def _inputs_key(demo: Any, predictor: dspy.Predict) -> str:
    return digest([demo.get(name) for name in predictor.signature.input_fields])


def copy_of(program: dspy.Module) -> dspy.Module:
    """A copy with predictors of its own that call the very same models."""
    originals = dict(program.named_predictors())
    try:
        duplicate = copy.deepcopy(program, {id(p.lm): p.lm for p in originals.values() if p.lm is not None})
    except Exception:  # The program holds a lock or a connection. DSPy's copy shares such attributes.
        duplicate = program.deepcopy()
    copies = dict(duplicate.named_predictors())
    for name, original in originals.items():
        if copies[name] is original:
            raise KitError(
                f"The predictor {name} cannot be copied, so tuning it would change your own program. "
                "Keep whatever cannot be copied (a lock, a connection) out of the list or dict that holds it."
            )
        copies[name].lm = original.lm
    return duplicate
