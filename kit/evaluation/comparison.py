"""Whether one run is better than another, row by row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from kit.errors import KitError
from kit.evaluation import wording
from kit.evaluation.costs import Saving
from kit.evaluation.graders.matching import same
from kit.evaluation.groups import Group, Names, group_columns, members
from kit.evaluation.report import MOST_GROUPS_SHOWN, Report, read_report, unit_of
from kit.evaluation.rows import Row
from kit.evaluation.statistics import paired_interval, rows_to_rule_out, unit_means
from kit.redaction import redact, redact_value
from kit.values import plain

ROUNDING = 1e-9

_Rows = dict[tuple[str, int], Row]


class Change(NamedTuple):
    before: Row
    after: Row

    def __str__(self) -> str:
        before, after = self
        inputs = ", ".join(str(value) for value in after.example.inputs().values())
        lines = [f"row {after.index}: {before.score:.2f} -> {after.score:.2f}  {inputs!r:.100}"]
        for label, row, other in (("before", before, after), ("after", after, before)):
            theirs = plain(other.outputs)
            differing = {name: value for name, value in plain(row.outputs).items() if value != theirs.get(name)}
            lines.append(f"  {label + ':':<8}{row.cause or ', '.join(f'{k}={v!r:.60}' for k, v in differing.items())}")
        return redact("\n".join(lines))


class GroupChange(NamedTuple):
    before: float
    after: float
    interval: tuple[float, float]  # Of the difference.
    rows: int

    def __str__(self) -> str:
        sure = "more than luck" if self.interval[1] < 0 or self.interval[0] > 0 else "could be luck"
        return f"from {self.before:.1%} to {self.after:.1%} on {wording.count(self.rows, 'row')} ({sure})"


class Parity(NamedTuple):
    """Whether a test ruled out a loss of more than `tolerance`. `rows_needed` is for one that could not tell."""

    verdict: Literal["as good", "worse", "unclear"]
    tolerance: float
    rows_needed: int | None = None

    def __str__(self) -> str:
        loss = f"a loss of more than {100 * self.tolerance:g} point{'s' * (self.tolerance != 0.01)}"
        if self.verdict != "unclear":
            return (
                f"as good: the test rules out {loss}" if self.verdict == "as good" else "worse: the test shows a loss"
            )
        if self.rows_needed is None:
            return f"unclear: the test cannot rule out {loss}, and more rows like these would not"
        return f"unclear: the test cannot rule out {loss}; about {self.rows_needed:,} rows like these would"


@dataclass(repr=False)
class Comparison:
    """`after` less `before`. The verdict is "unclear" unless the 95% interval leaves out zero."""

    difference: float
    interval: tuple[float, float]
    rows: int
    changed: list[Change]
    unpaired: int = 0
    copies: int = 0
    """Rows that repeat another's inputs. They are averaged with it, and count as one."""
    groups: dict[Group, GroupChange] = field(default_factory=dict)
    gaps: Sequence[float] = ()
    """The difference on each distinct row."""
    saving: Saving | None = None

    @property
    def worse_groups(self) -> dict[Group, GroupChange]:
        """Every group whose score fell, however few its rows, the largest fall first."""
        fell = [(group, change) for group, change in self.groups.items() if change.after < change.before - ROUNDING]
        return dict(sorted(fell, key=lambda pair: pair[1].after - pair[1].before))

    def losses(self) -> str:
        """The groups that got worse, one on a line."""
        lines = [(str(group), change) for group, change in self.worse_groups.items()]
        return wording.first_of(lines, MOST_GROUPS_SHOWN, "which fell no further") if lines else ""

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"

    def parity(self, tolerance: float) -> Parity:
        """A test of non-inferiority: "as good" only if the whole interval lies above `-tolerance`."""
        if self.interval[0] > -tolerance:
            return Parity("as good", tolerance)
        if self.verdict == "worse":
            return Parity("worse", tolerance)
        rows = rows_to_rule_out(tolerance, self.gaps)
        step = 10 ** max(0, len(str(rows)) - 2)  # Two figures, rounded up: it is only an estimate.
        return Parity("unclear", tolerance, rows and -(-rows // step) * step)

    def changes(self, limit: int = 20) -> str:
        """The rows that changed, the largest losses first."""
        more = [f"... and {len(self.changed) - limit} more"] if len(self.changed) > limit else []
        return "\n".join([*map(str, self.changed[:limit]), *more])

    def to_dict(self) -> dict[str, Any]:
        names = ("difference", "interval", "verdict", "rows", "unpaired", "copies")
        summary = {name: getattr(self, name) for name in names}
        changed = [
            {"row": after.index, "inputs": after.example.inputs(), "before": before.score, "after": after.score}
            for before, after in self.changed
        ]
        summary["groups"] = [group._asdict() | change._asdict() for group, change in self.groups.items()]
        summary["saving"] = self.saving and self.saving._asdict()
        summary["worse_groups"] = list(map(str, self.worse_groups))
        return summary | {"changed": redact_value(plain(changed))}

    def __str__(self) -> str:
        return self.headline() + (f"\n{wording.columns([('worse on', self.losses())])}" if self.worse_groups else "")

    def points(self) -> str:
        low, high = (100 * bound for bound in self.interval)
        return f"{100 * self.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"

    def headline(self) -> str:
        gained = sum(after.score > before.score for before, after in self.changed)
        unpaired = f"; {self.unpaired} more are in only one run" if self.unpaired else ""
        distinct = f" ({self.rows - self.copies} distinct)" if self.copies else ""
        return (
            f"{self.verdict}: {self.points()}; "
            f"of {self.rows} rows{distinct}, {gained} gained and {len(self.changed) - gained} lost{unpaired}"
        )

    __repr__ = __str__


def compare(before: Report | str | Path, after: Report | str | Path, *, group_by: Names = None) -> Comparison:
    """Pair the rows of two reports, saved reports or recorded runs by their content, in whatever order they ran.

    The groups are those of `group_by`, or else those of the reports.
    """
    first, second = read_report(before), read_report(after)
    if first.judges and second.judges and set(first.judges) != set(second.judges):
        raise KitError(
            f"The two runs had different judges: {', '.join(first.judges)} and {', '.join(second.judges)}. "
            "Give the judge a model of its own, as in `judge(rubric, lm=...)`, and evaluate both with it."
        )
    new = _by_content(second)
    old = _respelled(_by_content(first), new)
    pairs = [Change(old[key], row) for key, row in new.items() if key in old]
    foreign = (second.complete and old.keys() - new.keys()) and (first.complete and new.keys() - old.keys())
    if not pairs or foreign:
        raise KitError(
            f"The two runs scored different rows: {len(old)} and {len(new)}, with {len(pairs)} in common. "
            "Evaluate both on the same examples."
        )
    units, examples = [unit_of(pair.after) for pair in pairs], [pair.after.example for pair in pairs]

    def scores(positions: Sequence[int]) -> list[list[float]]:
        return [unit_means((units[at], pairs[at][side].score) for at in positions) for side in (0, 1)]

    if group_by is None:
        group_by = first.group_by if second.group_by is None else second.group_by
    groups = {}
    for group, positions in members(examples, group_columns(examples, group_by)).items():
        was, now = scores(positions)
        groups[group] = GroupChange(fmean(was), fmean(now), paired_interval(was, now), len(now))
    was, now = scores(range(len(pairs)))
    gaps = [b - a for a, b in zip(was, now, strict=True)]
    return Comparison(
        difference=fmean(gaps),
        interval=paired_interval(was, now),
        rows=len(pairs),
        changed=sorted(
            (p for p in pairs if p.before.score != p.after.score), key=lambda p: p.after.score - p.before.score
        ),
        unpaired=len(old) + len(new) - 2 * len(pairs),
        copies=len(pairs) - len(now),
        groups=groups,
        gaps=gaps,
        saving=Saving.of(pairs, units),
    )


def _respelled(old: _Rows, new: _Rows) -> _Rows:
    """The old rows, where one that differs from a new row only as a cell does from its typed value takes its key."""
    unmatched = {row.index: key for key, row in new.items() if key not in old}

    def respelled(key: tuple[str, int], row: Row) -> tuple[str, int]:
        other = None if key in new else unmatched.get(row.index)
        return other if other and same(plain(new[other].example), plain(row.example), loose=False) else key

    return {respelled(key, row): row for key, row in old.items()}


def _by_content(report: Report) -> _Rows:
    repeats: Counter[str] = Counter()
    rows = {}
    for row in report.rows:
        repeats[row.key] += 1
        rows[row.key, repeats[row.key]] = row
    return rows
