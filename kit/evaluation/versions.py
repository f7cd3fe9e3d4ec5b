"""How the programs that served production traffic compare, by their users' thumbs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean, median
from typing import Any

from kit.bridge.saved import SavedProgram, is_in_mlflow
from kit.errors import KitError
from kit.evaluation import wording
from kit.evaluation.statistics import mean_interval
from kit.tracking import production, registry
from kit.tracking.assessments import Thumb, by_people, review_of, scales_in

UNTUNED = "untuned"


@dataclass
class Version:
    """The traces that one program served. `program` is its fingerprint, or "untuned"."""

    program: str
    sources: set[str] = field(default_factory=set)  # The files, runs and registered versions that it was loaded from.
    errors: int = 0
    first: float = math.inf
    last: float = 0
    seconds: list[float] = field(default_factory=list, repr=False)
    tokens: list[int] = field(default_factory=list, repr=False)
    votes: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list), repr=False)  # By thread.

    @property
    def traces(self) -> int:
        return len(self.seconds)

    @property
    def thumbs_up(self) -> wording.Estimate | None:
        """The thumbs of one thread are averaged, and count as one."""
        shares = [fmean(votes) for votes in self.votes.values()]
        return wording.Estimate(fmean(shares), mean_interval(shares)) if shares else None

    def add(self, info: Any, thumb: bool | None) -> None:
        self.sources |= {source for source in [info.tags.get("kit.program_source")] if source}
        self.errors += info.state == "ERROR"
        self.first, self.last = min(self.first, info.request_time / 1000), max(self.last, info.request_time / 1000)
        self.seconds.append((info.execution_duration or 0) / 1000)
        if (tokens := (info.token_usage or {}).get("total_tokens")) is not None:
            self.tokens.append(tokens)
        if thumb is not None:
            self.votes[production.session_of(info) or info.trace_id].append(thumb)

    def to_dict(self) -> dict[str, Any]:
        summary = {name: getattr(self, name) for name in ("program", "traces", "errors", "first", "last")}
        summary |= {"sources": sorted(self.sources), "rated_threads": len(self.votes)}
        summary |= {"seconds": median(self.seconds), "tokens": fmean(self.tokens) if self.tokens else None}
        return summary | {"thumbs_up": (share := self.thumbs_up) and share._asdict()}

    def __str__(self) -> str:
        first, last = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M}" for at in (self.first, self.last))
        rated = f"{self.thumbs_up} thumbs up on {wording.count(len(self.votes), 'thread')}"
        tokens = f", {fmean(self.tokens):,.0f} tokens a trace" if self.tokens else ""
        lines = [
            ", ".join(sorted(self.sources)),
            rated if self.votes else "no thumbs",
            f"{wording.count(self.traces, 'trace')}, {self.errors:,} crashed, p50 {median(self.seconds):.2f} s{tokens}",
            f"from {first} to {last} UTC",
        ]
        return "\n".join(filter(None, lines))


@dataclass(repr=False)
class LiveComparison:
    """`after` less `before`, in the share of thumbs up. The verdict is "unclear" unless the interval leaves out 0."""

    before: Version
    after: Version

    @property
    def difference(self) -> float | None:
        old, new = self.before.thumbs_up, self.after.thumbs_up
        return new.score - old.score if old and new else None

    @property
    def interval(self) -> tuple[float, float]:
        """Each side's own interval, joined as in Newcombe (1998), since the two served different requests."""
        if not ((old := self.before.thumbs_up) and (new := self.after.thumbs_up)):
            return -1.0, 1.0
        below = math.hypot(new.score - new.interval[0], old.interval[1] - old.score)
        above = math.hypot(new.interval[1] - new.score, old.score - old.interval[0])
        return new.score - old.score - below, new.score - old.score + above

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"

    def to_dict(self) -> dict[str, Any]:
        summary = {name: getattr(self, name) for name in ("difference", "interval", "verdict")}
        return summary | {"before": self.before.to_dict(), "after": self.after.to_dict()}

    def __str__(self) -> str:
        before, after = self.before, self.after
        if self.difference is None:
            verdict = "unclear: both need thumbs. If they have some, name that feedback with --thumb."
        else:
            low, high = (100 * bound for bound in self.interval)
            verdict = f"{self.verdict}: {100 * self.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
        lines = [
            ("before", f"{before.program}\n{before}"),
            ("after", f"{after.program}\n{after}"),
            ("verdict", verdict),
        ]
        if before.last < after.first or after.last < before.first:
            lines.append(("note", "They served at different times, so the requests may have changed too."))
        return wording.columns(lines)

    __repr__ = __str__


def compare_versions(
    before: str | Path | None = None,
    after: str | Path | None = None,
    *,
    filter: str | None = None,
    thumb: Thumb = None,
    experiment: str | None = None,
) -> LiveComparison:
    """Compare two programs on their production traces; by default, the last two to go into service.

    Name each as for `kit.load`, by its fingerprint, or as "untuned". The options are those of `examples_from_traces`.
    """
    if (before is None) != (after is None):
        raise KitError("Name two programs to compare, or none for the last two that went into service.")
    with production.experiments(experiment) as found:
        versions, scales = _read(found, filter, thumb, ())
        if scales:  # A 1 among stars is no thumbs-up, which shows only once the other values have been seen.
            versions, _ = _read(found, filter, thumb, scales)
    served = f"The traces are of: {', '.join(versions) or 'none'}."
    if before is None or after is None:
        if len(versions) < 2:
            raise KitError(f"Fewer than two programs have served traffic. {served} Serve them with kit.track() on.")
        return LiveComparison(*sorted(versions.values(), key=lambda version: version.first)[-2:])
    programs = [str(name) if name in (*versions, UNTUNED) else _fingerprint(name) for name in (before, after)]
    for name, program in zip((before, after), programs, strict=True):
        if program not in versions:
            raise KitError(f"No production trace was served by {name}. {served}")
    if programs[0] == programs[1]:
        raise KitError(f"{before} and {after} are the same program, {programs[0]}. {served}")
    return LiveComparison(*(versions[program] for program in programs))


def _read(
    experiments: Iterable[production.Experiment], filter: str | None, thumb: Thumb, scales: Collection[str]
) -> tuple[dict[str, Version], set[str]]:
    versions, seen = dict[str, Version](), set[str]()
    for info in (info for experiment in experiments for info in experiment.infos(filter)):
        if not production.is_evaluation(info):
            program = info.tags.get("kit.program", UNTUNED)
            versions.setdefault(program, Version(program)).add(info, review_of(info, thumb, scales=scales).thumb)
            seen |= set() if callable(thumb) else scales_in(by_people(info))
    return versions, seen


def _fingerprint(source: str | Path) -> str:
    return (
        registry.read_program(str(source)).saved if is_in_mlflow(source) else SavedProgram.read(source)
    ).fingerprint()
