"""What a compile found."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from kit.bridge.sites import CallSite
from kit.bridge.tuning import Tuning
from kit.evaluation import wording
from kit.evaluation.comparison import Comparison
from kit.evaluation.groups import Group
from kit.evaluation.program import GraphProgram
from kit.evaluation.report import Report
from kit.models.usage import Usage
from kit.optimize.cost.summary import CostSummary
from kit.optimize.estimate import CostEstimate


class PromptText(NamedTuple):
    """A call site's prompt, for a person to read."""

    instructions: str = ""
    demos: str = ""  # With whatever else the tuning holds.

    @classmethod
    def of(cls, site: CallSite, tuning: Tuning) -> PromptText:
        instructions = site.full_instructions(tuning)
        demos = "\n".join(_readable(site, tuning)[len(instructions.splitlines()) :]).strip("\n")
        if site.library == "langchain" and not site.instructions:  # The first line is only for optimizers.
            instructions = instructions.partition("\n\n")[2]
        return cls(instructions, demos)

    def __str__(self) -> str:
        return "\n\n".join(filter(None, self))


@dataclass
class PredictorLine:
    name: str
    rows: int
    demos: int
    changed: bool
    new_instructions: bool = False
    remark: str = ""
    texts: tuple[PromptText, PromptText] = field(default=(PromptText(), PromptText()), repr=False)  # Before, after.
    pooled: str = ""  # What it does with a pool, in words.
    model: str | None = None

    @property
    def diff(self) -> str:
        before, after = (str(text).splitlines() for text in self.texts)
        return "\n".join(difflib.unified_diff(before, after, "before", "after", n=10**6, lineterm=""))

    def __str__(self) -> str:
        change = "new instructions" if self.new_instructions else "changed" if self.changed else "unchanged"
        counts = f"{wording.count(self.rows, 'row')}, {wording.count(self.demos, 'demo')}"
        counts += self.pooled and f", {self.pooled}"
        counts += f", on {self.model}" if self.model else ""
        return f"{self.name}: {counts}, {change}{self.remark and f' ({self.remark})'}"


@dataclass(repr=False)
class CompileResult:
    """`before`, `after` and `comparison` are on the test split, and None without one."""

    program: GraphProgram
    predictors: list[PredictorLine]
    before: Report | None
    after: Report | None
    comparison: Comparison | None
    selection_score: float | None
    usage: Usage
    estimate: CostEstimate
    stopped: str | None
    notes: list[str]
    run_id: str | None
    protected: list[Group] = field(default_factory=list)
    changed_options: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # Before and after.
    cost: CostSummary | None = None  # With `goal="cost"`.

    @property
    def changed(self) -> bool:
        return any(line.changed for line in self.predictors) or bool(self.changed_options)

    @property
    def complete(self) -> bool:
        """Whether the test finished. A search that a budget cut short says so in `stopped`."""
        return all(report.complete for report in (self.before, self.after) if report)

    @property
    def verdict(self) -> str:
        """In words, for a person. For code, there is `comparison.verdict`."""
        if not self.changed:
            return "unchanged: the program sends the same prompts as before"
        if self.comparison and self.cost and self.cost.parity:
            return f"{self.cost.parity}. The score changed by {self.comparison.points()}"
        if self.comparison:
            return self.comparison.headline()
        return "none: the test did not run" if self.before else "none: give a test split to measure the gain"

    def hurt_groups(self, comparison: Comparison | None = None) -> list[Group]:
        """The protected groups that scored lower in the test, or in another comparison."""
        comparison = comparison or self.comparison
        return [group for group in self.protected if comparison and group in comparison.worse_groups]

    def to_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("before", "after", "comparison", "usage", "estimate", "cost")}
        plain = ("changed", "complete", "selection_score", "stopped", "notes", "run_id")
        return (
            {name: part and part.to_dict() for name, part in parts.items()}
            | {name: getattr(self, name) for name in plain}
            | {"graph_options": self.program.graph_options}
            | {"protected": list(map(str, self.protected))}
            | {"predictors": [{k: v for k, v in asdict(line).items() if k != "texts"} for line in self.predictors]}
        )

    def __str__(self) -> str:
        return wording.columns([*self._scores(), *self._details()])

    __repr__ = __str__

    def _scores(self) -> Iterator[tuple[str, Any]]:
        for label, report in (("before", self.before), ("after", self.after)):
            if report:
                crashes = f"; {report.errors} crashed: {report.causes.most_common(1)[0][0]}" if report.errors else ""
                yield label, report.headline() + crashes
        yield "verdict", self.verdict
        if self.comparison and self.comparison.worse_groups:
            yield "worse on", self.comparison.losses()
        yield from self.after.shortcut_lines() if self.after else ()
        if self.selection_score is not None:
            yield (
                "selection",
                f"{self.selection_score:.1%} on validation rows (optimistic: the winner was picked on them)",
            )
        if self.before and self.after and self.after.rows:
            yield (
                "cost a row",
                f"before: {wording.cost(self.before.per_row)}\nafter:  {wording.cost(self.after.per_row)}",
            )

    def _details(self) -> Iterator[tuple[str, Any]]:
        yield from self.cost.lines() if self.cost else ()
        yield "spent", self.usage
        if chosen := self.program.graph_options:
            was = {name: f" (was {before!r})" for name, (before, _) in self.changed_options.items()}
            yield "options", ", ".join(f"{name}={value!r}{was.get(name, '')}" for name, value in chosen.items())
        yield "predictors", "\n".join(map(str, self.predictors))
        if self.stopped:
            yield "stopped", self.stopped
        yield from (("note", note) for note in self.notes)
        if self.run_id:
            yield "run", self.run_id


def changed_options(student: GraphProgram, tuned: GraphProgram) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (student.graph_options[name], value) for name, value in tuned.graph_options.items()}
    return {name: (before, after) for name, (before, after) in pairs.items() if repr(before) != repr(after)}


def predictor_lines(student: GraphProgram, tuned: GraphProgram) -> list[PredictorLine]:
    before, after = student.binding().tunings, tuned.binding().tunings
    lines = []
    for site in tuned.sites:
        old, new = before[site.name], after[site.name]
        texts = PromptText.of(site, old), PromptText.of(site, new)
        remark = "keeps its instructions, which vary by row" if site.instructions is None else ""
        demos, reworded = (
            site.own_demos if new.demos is None else new.demos,
            (old.instructions, old.tool_notes) != (new.instructions, new.tool_notes),
        )
        lines.append(
            PredictorLine(site.name, len(site.rows), len(demos), old != new, reworded, remark, texts, new.pooled())
        )
        lines[-1].model = new.model.name if new.model else None
    late = "appeared after discovery, so it was not tuned"
    return lines + [
        PredictorLine(s.name, len(s.rows), len(s.own_demos), False, remark=late) for s in tuned.catalog.late
    ]


def _readable(site: CallSite, tuning: Tuning) -> list[str]:
    lines = site.full_instructions(tuning).splitlines()
    lines += ["", f"[Answered by {tuning.model.name}]"] if tuning.model else []
    for demo in filter(None, map(site.demo, site.own_demos)) if tuning.demos is None else tuning.demos:
        lines.append("")
        for name, value in demo.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += f"{name}: {text}".splitlines()
    return [*lines, "", f"({tuning.pooled()})"] if tuning.pool else lines
