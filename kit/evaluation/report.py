"""What an evaluation found."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any, NamedTuple

from kit.errors import KitError
from kit.evaluation import wording
from kit.evaluation.export import append_rows, write_rows
from kit.evaluation.groups import Group, group_columns, members
from kit.evaluation.records import read_record, record
from kit.evaluation.rows import Row
from kit.evaluation.statistics import mean_interval, pass_all_k, pass_at_k, unit_means
from kit.files import write_atomically
from kit.models.usage import Usage
from kit.redaction import MASK, Redactor
from kit.values import digest, plain

UNEXPLAINED = "(no check failed)"
MOST_GROUPS_SHOWN = 10


class GroupScore(NamedTuple):
    score: float
    interval: tuple[float, float]
    rows: int

    def __str__(self) -> str:
        return f"{wording.Estimate(self.score, self.interval)} on {wording.count(self.rows, 'row')}"


@dataclass(repr=False)
class Report:
    """`rows` holds the finished rows. One that an outage, a budget or Ctrl-C cut short is left out, not failed.

    Rows with the same inputs are averaged, and count as one in every score. `judges` are the models that graded.
    """

    rows: list[Row]
    planned: int
    usage: Usage
    stopped: KitError | None = None
    notes: list[str] = field(default_factory=list)
    run_id: str | None = None
    judges: list[str] = field(default_factory=list)
    group_by: list[str] | None = None  # None stands for the labels that are a closed set.

    @property
    def complete(self) -> bool:
        return len(self.rows) == self.planned

    @property
    def score(self) -> float | None:
        """The mean from 0 to 1, or None if no row finished."""
        return fmean(self._by_unit(row.score for row in self.rows)) if self.rows else None

    @functools.cached_property
    def interval(self) -> tuple[float, float]:
        return mean_interval(self._by_unit(row.score for row in self.rows))

    @property
    def distinct_rows(self) -> int:
        return len(set(self._units))

    @property
    def errors(self) -> int:
        return self.causes.total()

    @property
    def causes(self) -> Counter[str]:
        return Counter(run.cause for run in self._runs() if run.status == "error")

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if not all(run.passed for run in row.runs)]

    @property
    def failed_steps(self) -> Counter[str]:
        """How many failed rows first went wrong at each step."""
        return Counter(row.failed_at or UNEXPLAINED for row in self.failed)

    @property
    def trials(self) -> int:
        return len(self.rows[0].runs) if self.rows else 1

    @property
    def pass_at_k(self) -> wording.Estimate:
        """The share of rows that passed in at least one trial."""
        return self._over_trials(pass_at_k)

    @property
    def pass_all_k(self) -> wording.Estimate:
        """The share of rows that passed in every trial: pass^k."""
        return self._over_trials(pass_all_k)

    @functools.cached_property
    def parts(self) -> dict[str, wording.Estimate]:
        """Each grader's own score, when several scored the run. A crashed row counts as 0 in each."""
        names = dict.fromkeys(name for row in self.rows for name in row.parts)
        return {
            name: _estimate(self._by_unit(row.parts.get(name) if row.parts else 0.0 for row in self.rows))
            for name in names
        }

    @functools.cached_property
    def group_columns(self) -> list[str]:
        return group_columns([row.example for row in self.rows]) if self.group_by is None else self.group_by

    @functools.cached_property
    def groups(self) -> dict[Group, GroupScore]:
        """The score of each label, or of each value in the columns of `group_by`. The keys are `(column, value)`."""
        groups = {}
        for group, positions in members((row.example for row in self.rows), self.group_columns).items():
            scores = unit_means((self._units[at], self.rows[at].score) for at in positions)
            groups[group] = GroupScore(*_estimate(scores), len(scores))
        return groups

    @property
    def shortcuts(self) -> dict[str, GroupScore]:
        """For each call site with a shortcut, the runs in which that answered and their score."""
        names = sorted({name for run in self._runs() for name in run.shortcuts})
        scores = {name: [run.score for run in self._runs() if name in run.shortcuts] for name in names}
        return {name: GroupScore(*_estimate(each), len(each)) for name, each in scores.items()}

    def shortcut_lines(self) -> Iterator[tuple[str, str]]:
        for name, answered in self.shortcuts.items():
            share = f"{answered.rows} of {len(self.rows) * self.trials} runs"
            yield "shortcut", f"answered for the model at {name} in {share}, which scored {answered.score:.1%}"

    @property
    def latency(self) -> dict[str, float]:
        """Seconds a run, without the metric."""
        return percentiles([run.seconds for run in self._runs()])

    @property
    def per_row(self) -> dict[str, float | None]:
        """What one run costs with nothing cached, without the metric."""
        runs = list(self._runs())
        total = sum((run.usage for run in runs), Usage()).total
        amounts = {name: getattr(total, name) for name in ("calls", "tokens", "dollars")}
        return {name: amount / len(runs) if runs and amount is not None else None for name, amount in amounts.items()}

    def table(self) -> Iterator[dict[str, Any]]:
        """One flat, redacted record for each run."""
        redactor, has_shortcuts = Redactor(), bool(self.shortcuts)
        for run in self._runs():
            total = run.usage.total
            record: dict[str, Any] = {"row": run.index, "trial": run.trial, "score": run.score}
            record |= {f"score.{name}": score for name, score in run.parts.items()}
            record |= {f"example.{name}": value for name, value in run.example.items()}
            record |= {f"output.{name}": value for name, value in run.outputs.items()}
            record |= {name: getattr(run, name) for name in ("error", "feedback", "failed_at", "seconds", "trace_id")}
            record |= {"calls": total.calls, "tokens": total.tokens, "dollars": total.dollars}
            record |= {"shortcuts": ", ".join(run.shortcuts)} if has_shortcuts else {}
            yield redactor.value(plain(record))

    def export(self, path: str | Path) -> None:
        """Write the table of runs as CSV or JSONL."""
        write_rows(path, self.table())

    def export_chats(self, path: str | Path) -> int:
        """Write each model call of the passing runs as a line of chat JSONL, and return how many."""
        passing = [run for run in self._runs() if run.worth_learning()]
        if any(run.usage.total.calls and not run.calls for run in passing):
            raise KitError("This report kept no prompts. Evaluate with `keep_calls=True`; the replies are cached.")
        chats = ([*c.messages, {"role": "assistant", "content": c.reply}] for run in passing for c in run.calls)
        masked = map(Redactor().value, map(plain, chats))
        lines = dict.fromkeys(json.dumps({"messages": chat}, ensure_ascii=False) for chat in masked)
        write_atomically(path, "".join(f"{line}\n" for line in lines))
        return len(lines)

    def append_regressions(self, path: str | Path, rows: Iterable[Row | str] | None = None) -> int:
        """Add the failed examples, or those of given rows or trace ids, to a data file. Returns how many were new."""
        by_trace = {run.trace_id: run for run in self._runs()}
        chosen = self.failed if rows is None else list(rows)
        if unknown := [row for row in chosen if isinstance(row, str) and row not in by_trace]:
            raise KitError(f"This report has no trace {unknown[0]}. Take ids from its rows' `trace_id`.")
        examples = (by_trace[row].example if isinstance(row, str) else row.example for row in chosen)
        return append_rows(path, Redactor().value([plain(example, not_finite="null") for example in examples]))

    def save(self, path: str | Path) -> None:
        """Record the report as JSON, for `kit.compare` and `assert_no_worse`."""
        write_atomically(path, record(self))

    def to_dict(self) -> dict[str, Any]:
        names = ("score", "interval", "errors", "complete", "planned", "latency", "per_row", "trials")
        summary = {name: getattr(self, name) for name in (*names, "distinct_rows", "judges", "notes", "run_id")}
        summary |= {
            "rows": len(self.rows),
            "usage": self.usage.to_dict(),
            "stopped": self.stopped and str(self.stopped),
        }
        summary |= {"causes": dict(self.causes), "failed_steps": dict(self.failed_steps)}
        summary["parts"] = {name: part._asdict() for name, part in self.parts.items()}
        summary["shortcuts"] = {name: answered._asdict() for name, answered in self.shortcuts.items()}
        summary["groups"] = [group._asdict() | score._asdict() for group, score in self.groups.items()]
        if self.trials > 1:
            summary |= {"pass_at_k": self.pass_at_k._asdict(), "pass_all_k": self.pass_all_k._asdict()}
        return summary

    def __str__(self) -> str:
        return wording.columns([*self._score_lines(), *self._failure_lines(), *self._cost_lines()])

    __repr__ = __str__

    def headline(self) -> str:
        planned = wording.count(self.planned, "row")
        rows = planned if self.complete else f"{len(self.rows)} of {planned}, INCOMPLETE"
        if self.distinct_rows < len(self.rows):
            rows += f" ({self.distinct_rows} distinct)"
        return (
            f"unknown, on {rows}" if self.score is None else f"{wording.Estimate(self.score, self.interval)} on {rows}"
        )

    def _score_lines(self) -> Iterator[tuple[str, Any]]:
        yield "score", self.headline()
        yield from ((f"  {name}", part) for name, part in self.parts.items())
        if self.trials > 1:
            yield from ((f"pass@{self.trials}", self.pass_at_k), (f"pass^{self.trials}", self.pass_all_k))
        yield from self.shortcut_lines()
        if self.judges:
            yield "judged by", ", ".join(self.judges)
        for column in self.group_columns if self.rows else ():
            scores = [(group.value, score) for group, score in self.groups.items() if group.column == column]
            lowest_first = sorted(scores, key=lambda pair: pair[1].score)
            yield f"by {column}", wording.first_of(lowest_first, MOST_GROUPS_SHOWN, "no lower")

    def _failure_lines(self) -> Iterator[tuple[str, Any]]:
        if self.stopped and not self.complete:
            yield "stopped", self.stopped
        if self.errors:
            yield "errors", f"{self.errors}, counted as failures"
            yield from (("", f"{count} x {cause}") for cause, count in self.causes.most_common(5))
        if set(self.failed_steps) - {UNEXPLAINED}:
            yield "failed at", ", ".join(f"{step} {count}" for step, count in self.failed_steps.most_common())
        yield from (("note", note) for note in self.notes)

    def _cost_lines(self) -> Iterator[tuple[str, Any]]:
        yield "usage", self.usage
        for breakdown in (self.usage.by_model, self.usage.by_node):
            yield from ((f"  {name or 'outside nodes'}", usage) for name, usage in sorted(breakdown.items()))
        if self.latency:
            yield "latency", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in self.latency.items())
        if self.run_id:
            yield "run", self.run_id

    def _runs(self) -> Iterator[Row]:
        return (run for row in self.rows for run in row.runs)

    def _over_trials(self, chance: Callable[[int, int, int], float]) -> wording.Estimate:
        k = self.trials
        return _estimate(self._by_unit(chance(sum(run.passed for run in row.runs), k, k) for row in self.rows))

    @functools.cached_property
    def _units(self) -> list[str]:
        return [unit_of(row) for row in self.rows]

    def _by_unit(self, scores: Iterable[float | None]) -> list[float]:
        return unit_means((unit, score) for unit, score in zip(self._units, scores, strict=True) if score is not None)


def percentiles(seconds: list[float]) -> dict[str, float]:
    cuts = quantiles(seconds * 2 if len(seconds) == 1 else seconds, n=20, method="inclusive") if seconds else None
    return {"p50": cuts[9], "p95": cuts[18]} if cuts else {}


def unit_of(row: Row) -> str:
    """Equal for rows with the same inputs. Masked ones may have differed, so there the whole row's key decides."""
    inputs = plain(row.example.inputs())
    return row.key if MASK in str(inputs) else digest(inputs)


def _estimate(scores: list[float]) -> wording.Estimate:
    return wording.Estimate(fmean(scores), mean_interval(scores))


def read_report(source: Report | str | Path) -> Report:
    """The report itself, or one from a saved file or an MLflow run."""
    if isinstance(source, Report):
        return source
    if not isinstance(source, str | Path):
        raise KitError(f"Expected a report, a saved report's path or a run's id, not {type(source).__name__}.")
    return Report(**read_record(source))
