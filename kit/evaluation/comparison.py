"""Whether one run is better than another, row by row."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from kit.errors import KitError
from kit.evaluation.records import read_report
from kit.evaluation.report import Report
from kit.evaluation.rows import Row
from kit.evaluation.statistics import paired_interval
from kit.redaction import redact, redact_value
from kit.values import plain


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


@dataclass(repr=False)
class Comparison:
    """`after` less `before`. The verdict is "unclear" unless the 95% interval leaves out zero."""

    difference: float
    interval: tuple[float, float]
    rows: int
    changed: list[Change]
    unpaired: int = 0

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"

    def changes(self, limit: int = 20) -> str:
        """The rows that changed, the largest losses first."""
        more = [f"... and {len(self.changed) - limit} more"] if len(self.changed) > limit else []
        return "\n".join([*map(str, self.changed[:limit]), *more])

    def to_dict(self) -> dict[str, Any]:
        summary = {name: getattr(self, name) for name in ("difference", "interval", "verdict", "rows", "unpaired")}
        changed = [
            {"row": after.index, "inputs": after.example.inputs(), "before": before.score, "after": after.score}
            for before, after in self.changed
        ]
        return summary | {"changed": redact_value(plain(changed))}

    def __str__(self) -> str:
        low, high = (100 * bound for bound in self.interval)
        gained = sum(after.score > before.score for before, after in self.changed)
        unpaired = f"; {self.unpaired} more are in only one run" if self.unpaired else ""
        return (
            f"{self.verdict}: {100 * self.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f}); "
            f"of {self.rows} rows, {gained} gained and {len(self.changed) - gained} lost{unpaired}"
        )

    __repr__ = __str__


def compare(before: Report | str | Path, after: Report | str | Path) -> Comparison:
    """Pair the rows of two reports, saved reports or recorded runs by their content, in whatever order they ran."""
    first, second = read_report(before), read_report(after)
    old, new = _by_content(first), _by_content(second)
    pairs = [Change(old[key], row) for key, row in new.items() if key in old]
    foreign = (second.complete and old.keys() - new.keys()) and (first.complete and new.keys() - old.keys())
    if not pairs or foreign:
        raise KitError(
            f"The two runs scored different rows: {len(old)} and {len(new)}, with {len(pairs)} in common. "
            "Evaluate both on the same examples."
        )
    return Comparison(
        difference=fmean(pair.after.score - pair.before.score for pair in pairs),
        interval=paired_interval([pair.before.score for pair in pairs], [pair.after.score for pair in pairs]),
        rows=len(pairs),
        changed=sorted(
            (p for p in pairs if p.before.score != p.after.score), key=lambda p: p.after.score - p.before.score
        ),
        unpaired=len(old) + len(new) - 2 * len(pairs),
    )


def _by_content(report: Report) -> dict[tuple[str, int], Row]:
    repeats: Counter[str] = Counter()
    rows = {}
    for row in report.rows:
        repeats[row.key] += 1
        rows[row.key, repeats[row.key]] = row
    return rows
