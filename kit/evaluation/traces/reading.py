"""`kit.examples_from_traces`: the production traces that someone judged or corrected, as rows."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import dspy

from kit.errors import KitError
from kit.evaluation.data import Example
from kit.evaluation.formats.common import field_name, is_blank, match_key
from kit.evaluation.graders.fields import MISSING
from kit.evaluation.rows import input_key
from kit.evaluation.scorers import reply_of
from kit.evaluation.traces import values
from kit.evaluation.traces.columns import ABOUT, FEEDBACK, REPLAYED, SERVED, THREAD, THUMB, TRACE, labels_of
from kit.redaction import Redactor
from kit.tracking import production
from kit.tracking.assessments import Review, Thumb, by_people, review_of, scales_in
from kit.tracking.served_runs import ServedRun, Unusable, served_run
from kit.values import digest

Labels = str | Mapping[str, str]
_A_CORRECTION = r"(expected|correct(ed)?|gold|right|true|ideal|reference)?(label|answer|response|output|reply|{})?"
_A_CORRECTION += "|expectation|correction|groundtruth"

logger = logging.getLogger(__name__)


def examples_from_traces(
    label: Labels = "answer",
    filter: str | None = None,
    *,
    thumb: Thumb = None,
    inputs: str | Iterable[str] | None = None,
    experiment: str | None = None,
) -> list[dspy.Example]:
    """Rows from the active experiment's production traces, oldest first.

    A correction (an expectation) is the label. With a thumbs-up the output is, and a thumbs-down has none. `label`
    names the column and the state key, or maps each column to its key. `filter` is an MLflow search. `thumb` names the
    feedback to read, or is a function from each `Feedback` to True, False or None. `inputs` keeps only those inputs.
    """
    return read_traces(label, filter, thumb=thumb, inputs=inputs, experiment=experiment).rows


@dataclass
class Reading:
    """The rows, and what became of the other traces."""

    source: str = ""
    traces: int = 0
    rows: list[dspy.Example] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        judged = sum(not labels_of(row) for row in self.rows)
        lines = [f"Read {self.traces:,} traces from {self.source}."]
        lines += [f"{len(self.rows):,} rows, of which {judged:,} have only a thumbs-down."] if self.rows else []
        left_out = "; ".join(f"{count:,} {why}" for why, count in self.left_out.most_common())
        return " ".join([*lines, *([f"Left out: {left_out}."] if left_out else [])])

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"rows": len(self.rows), "left_out": dict(self.left_out)}


def read_traces(
    label: Labels = "answer",
    filter: str | None = None,
    *,
    thumb: Thumb = None,
    inputs: str | Iterable[str] | None = None,
    experiment: str | None = None,
    accepted: Iterable[str] | None = None,
) -> Reading:
    """With `accepted`, a graph's input keys, the traces of other graphs are left out."""
    reader = _Reader(_columns(label), thumb, [inputs] if isinstance(inputs, str) else inputs, accepted)
    with production.experiments(experiment) as found:
        reader.reading.source = " and ".join(map(str, found))
        for each in found:
            reader.read(each, filter)
    reading = reader.finish()
    if not reading.rows:
        mend = "Give some a thumb with `mlflow.log_feedback`, or a correction with `mlflow.log_expectation`."
        mend = mend if reading.traces else "Check the filter, or name another experiment with `experiment=`."
        raise KitError(" ".join([f"No trace makes a row. {reading}", *(reading.notes or [mend])]))
    for note in reading.notes:
        logger.warning("%s", note)
    return reading


def _columns(label: Labels) -> dict[str, str]:
    fields = {label.rpartition(".")[2]: label} if isinstance(label, str) else label
    names = [*fields, *fields.values()] if isinstance(fields, Mapping) else []
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise KitError(f'`label` must be a name such as "answer", or a dict of columns and state keys, not {label!r}.')
    if taken := [column for column in fields if column in (*ABOUT, *REPLAYED)]:
        raise KitError(f'A row from a trace has its own column {taken[0]!r}. Pass label={{"expected": "{taken[0]}"}}.')
    return dict(fields)


@dataclass(slots=True)
class _Case:
    """The traces that have the same inputs, output and review. The oldest stands for them, so it keeps its split."""

    fields: dict[str, Any]
    corrections: dict[str, Any]
    approved: dict[str, Any]
    is_reply: bool  # The label's key was not in the output, so the reply stands in.
    first: int
    last: int
    count: int = 1


class _Reader:
    def __init__(
        self, columns: dict[str, str], thumb: Thumb, chosen: Iterable[str] | None, accepted: Iterable[str] | None
    ) -> None:
        self._columns, self._thumb = columns, thumb
        self._chosen = None if chosen is None else set(chosen)
        self._accepted = None if accepted is None else {*accepted, *REPLAYED}
        self._cases: dict[str, dict[str, _Case]] = {}
        self._scales: set[str] = set()
        self._unread: set[str] = set()
        self._other_expectations: set[str] = set()
        self._has_field = self._has_correction = self._has_no_label = False
        self._redactor = Redactor()  # MLflow's own autologging masks nothing.
        self.reading = Reading()

    def read(self, experiment: production.Experiment, filter: str | None) -> None:
        """Spans are fetched only for the few traces that someone has reviewed."""
        left_out, reviewed = self.reading.left_out, []
        for info in experiment.infos(filter):
            self.reading.traces += 1
            if production.is_evaluation(info):
                left_out["are from evaluations"] += 1
            elif assessments := by_people(info):
                reviewed.append(info.trace_id)
                self._scales |= set() if callable(self._thumb) else scales_in(assessments)
            else:
                left_out["have no thumb or correction"] += 1
        left_out["are incomplete"] += len(reviewed)
        for trace in experiment.traces(reviewed):
            left_out["are incomplete"] -= 1
            try:
                self._add(trace.info, served_run(trace, experiment.before(trace.info)))
            except Unusable as reason:
                left_out[str(reason)] += 1

    def _add(self, info: Any, run: ServedRun) -> None:
        review = review_of(info, self._thumb, scales=self._scales, spans=run.spans)
        self._unread.update(review.unread)
        inputs, corrections = self._inputs(run), self._corrections(review)
        if review.thumb is None and not corrections:
            raise Unusable("have opposite thumbs" if review.split_vote else "have no thumb or correction")
        made = {column: values.field_of(run.outputs, key) for column, key in self._columns.items()}
        made = {column: value for column, value in made.items() if value is not MISSING and value is not None}
        self._has_field |= bool(made)
        reply, is_lone = reply_of(run.outputs, inputs), len(self._columns) == 1
        is_reply = not made and is_lone and not is_blank(reply) and not isinstance(reply, Mapping)
        made = dict.fromkeys(self._columns, reply) if is_reply else made
        self._has_no_label |= bool(review.thumb and run.outputs is not None and not made)
        is_label = made and is_lone and not {*self._columns.values()} & {*values.TOOL_FIELDS}
        about = {SERVED: next(iter(made.values())) if is_label else reply, FEEDBACK: review.comment}
        about |= {THUMB: {True: "up", False: "down", None: None}[review.thumb], THREAD: run.thread}
        approved = made if review.thumb else {}
        fields, corrections, approved = self._redactor.value([inputs | about, corrections, approved])
        time, key = info.request_time, input_key(Example(fields).with_inputs(*inputs))
        new = _Case(fields | {TRACE: info.trace_id}, corrections, approved, is_reply, time, time)
        cases = self._cases.setdefault(digest(key), {})
        if (old := cases.setdefault(digest([corrections, about[SERVED], approved, review.thumb]), new)) is not new:
            earlier, later = sorted((old, new), key=lambda case: (case.first, case.fields[TRACE]))
            old.fields = earlier.fields | {FEEDBACK: earlier.fields[FEEDBACK] or later.fields[FEEDBACK]}
            old.first, old.last, old.count = earlier.first, max(old.last, time), old.count + 1

    def _inputs(self, run: ServedRun) -> dict[str, Any]:
        keys = {key.partition(".")[0] for key in self._columns.values()} - {"messages"}
        inputs = values.inputs_of(run, keys, self._chosen)
        if self._accepted is not None:  # LangGraph dropped the others in production too.
            inputs = {name: value for name, value in inputs.items() if name in self._accepted}
        if inputs.keys() <= {*REPLAYED}:
            raise Unusable("have other inputs")
        if "mlflow-attachment://" in json.dumps(inputs):
            raise Unusable("hold a file that MLflow stored apart")
        if both := inputs.keys() & self._columns.keys():
            name = both.pop()
            raise KitError(f'{name!r} is an input, so it cannot be the label too. Pass label={{"expected": "{name}"}}.')
        if both := inputs.keys() & {*ABOUT}:
            mend = "Name the other inputs with `inputs=` or --inputs."
            raise KitError(f"The traces have the input {both.pop()!r}, which a row from a trace has itself. {mend}")
        return inputs

    def _corrections(self, review: Review) -> dict[str, Any]:
        """By column. An expectation that is no label, such as `expected_facts`, gets a column for scorers to read."""
        corrections = {}
        for name in sorted([*review.expectations, *review.disputed], key=lambda name: name in self._columns):
            column = next((column for column in self._columns if self._corrects(name, column)), None)
            if column and name in review.disputed:
                raise Unusable("have corrections that differ")
            value = review.expectations.get(name)
            if column:  # It may be the whole state that was expected.
                part = values.field_of(value, self._columns[column])
                is_chat = isinstance(value, Mapping) and "messages" in value
                corrections[column] = part if part is not MISSING else reply_of(value, {}) if is_chat else value
                self._has_correction = True
            elif value is not None and field_name(name) not in (*ABOUT, *REPLAYED):
                corrections[field_name(name)] = value
                self._other_expectations.add(name)
        return corrections

    def _corrects(self, name: str, column: str) -> bool:
        own = {match_key(start + each) for each in (column, self._columns[column]) for start in ("", "expected_")}
        pattern = _A_CORRECTION.format(re.escape(match_key(column)))
        is_only = len(self._columns) == 1 and self._columns[column] not in values.TOOL_FIELDS
        return match_key(name) in own or bool(is_only and re.fullmatch(pattern, match_key(name)))

    def finish(self) -> Reading:
        reading, kept = self.reading, []
        while self._cases:
            cases = list(self._cases.popitem()[1].values())
            for case in cases:
                if case.is_reply and self._has_field:  # Other runs set the key, so this one took another branch.
                    case.approved = {}
            best, reason = _settled(cases)
            reading.left_out[reason] += sum(case.count for case in cases) - bool(best)
            kept += [best] if best else []
        for case in sorted(kept, key=lambda case: (case.first, case.fields[TRACE])):
            inputs = {name: value for name, value in case.fields.items() if name not in ABOUT}
            labels = {name: value for name, value in (case.approved | case.corrections).items() if name not in inputs}
            about = {name: case.fields[name] for name in ABOUT}
            reading.rows.append(Example(inputs | labels | about).with_inputs(*inputs))
        reading.left_out, reading.notes = +reading.left_out, self._notes()
        return reading

    def _notes(self) -> list[str]:
        notes, columns = [], ", ".join(map(repr, self._columns))
        if self._unread and not self._thumb:
            mend = "If it is one, name it with `thumb=` or --thumb; for a scale, pass a function."
            notes.append(f"The feedback {', '.join(map(repr, sorted(self._unread)))} was not read as a thumb. {mend}")
        if self._other_expectations and not self._has_correction:
            names = ", ".join(map(repr, sorted(self._other_expectations)))
            notes.append(f"No expectation corrects {columns}; they are named {names}. Set `label=` or --label.")
        if self._has_no_label and not self._has_field:
            notes.append(f"No output holds {columns}. Name a key of the final state with `label=` or --label.")
        return notes


_NO_OUTPUT = "have a thumbs-up but failed, paused or did not set the label"


def _settled(cases: list[_Case]) -> tuple[_Case | None, str]:
    """Of traces with the same inputs, the one to keep, and why the others go.

    That is the latest correction, or else the output with the most thumbs up beyond its thumbs down, or else a
    thumbs-down.
    """
    downs = [case for case in cases if case.fields[THUMB] == "down"]
    ups = [case for case in cases if case.approved]

    def lead(up: _Case) -> int:
        return up.count - sum(down.count for down in downs if down.fields[SERVED] == up.fields[SERVED])

    if corrected := [case for case in cases if case.corrections]:
        return max(corrected, key=lambda case: case.last), "are duplicates"
    if ups and lead(best := max(ups, key=lambda case: (lead(case), -case.first))) >= 0:
        return (best, "are duplicates") if lead(best) else (None, "have opposite thumbs")
    if downs:
        return max(downs, key=lambda case: (bool(case.fields[FEEDBACK]), -case.first)), "are duplicates"
    return None, _NO_OUTPUT
