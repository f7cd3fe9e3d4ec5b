"""What graders share: the calling convention, the labels that they need, and combining scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import dspy

from kit.evaluation.formats.common import match_key
from kit.evaluation.graders.fields import Label, MissingLabel
from kit.evaluation.metric import Grade, Metric, MetricError, Score, UnsetField, grade, merge


class Target(NamedTuple):
    """An output that a grader would pass on a row, from which a demo can be made."""

    field: str | None
    """A dotted path into the final state. None for the run's tool calls."""
    label: Any
    """For tool calls, a list of `ToolCall`s, whose `args` are None where the label names only the tool."""
    single: Any = None
    """The label for a field that holds one value: where it lists several right answers, the first."""


class Grader:
    """A metric made from `check(example, prediction)`.

    `labels` are the readers of the labels that it needs, and `fields` the paths that it reads of the final state.
    `targets(example)` gives the right outputs for a row, where the labels say what they are.
    """

    def __init__(
        self,
        name: str,
        check: Callable[[Any, Any], Grade],
        labels: Sequence[Label] = (),
        fields: Sequence[str] = (),
        targets: Callable[[Any], list[Target]] = lambda example: [],
    ) -> None:
        self.__name__ = name
        self.check = check
        self.labels = labels
        self.fields = fields
        self.targets = targets

    def __call__(
        self, example: Any, prediction: Any, trace: Any = None, pred_name: str | None = None, pred_trace: Any = None
    ) -> Any:
        if prediction is None:
            result = Grade(0.0, feedback="The run failed.")
        else:
            result = self._grade(example, prediction, trace, pred_name, pred_trace)
        return Score.of(result) if pred_name is None else dspy.Prediction(score=result.score, feedback=result.feedback)

    def _grade(self, example: Any, prediction: Any, *context: Any) -> Grade:
        try:
            return self.check(example, prediction)
        except UnsetField as unset:
            return Grade(0.0, feedback=str(unset))

    def __repr__(self) -> str:
        return f"<grader {self.__name__}>"


class _Combined(Grader):
    def __init__(self, metrics: Mapping[str, Metric], total: Callable[[list[float]], float]) -> None:
        if not metrics:
            raise MetricError("Name at least one metric to combine, such as answer=exact_match().")
        self.__name__ = "+".join(metrics)
        self.labels = labels_read(metrics)
        self.fields = fields_read(metrics)
        self.targets = lambda example: targets(metrics, example)
        self.metrics = metrics
        self.total = total

    def _grade(self, example: Any, prediction: Any, *context: Any) -> Grade:
        return merge(
            {name: grade(one, example, prediction, *context) for name, one in self.metrics.items()}, self.total
        )


def all_of(**metrics: Metric) -> Grader:
    """The lowest of several scores, so a run passes only if it passes each. Each is reported as a part."""
    return _Combined(metrics, min)


def mean_of(**metrics: Metric) -> Grader:
    """The mean of several scores. Each is reported as a part."""
    return _Combined(metrics, fmean)


def check_labels(metric: Metric, examples: Iterable[dspy.Example]) -> None:
    """Refuse, before any model call, a row that lacks a label which the kit's graders in this metric will read."""
    labels = labels_read(metric)
    for number, example in enumerate(examples, 1):
        for label in labels:
            try:
                label(example)
            except Exception as error:
                raise MetricError(f"Cannot read the label of row {number}: {error}") from error


def targets(metric: Metric, example: dspy.Example) -> list[Target]:
    """The right outputs for a row, as far as the kit's graders in this metric know them."""
    return [target for grader in _graders(metric) for target in grader.targets(example)]


def labels_read(metric: Metric) -> list[Label]:
    return [label for grader in _graders(metric) for label in grader.labels]


def label_sources(metric: Metric) -> dict[str, str]:
    """For each label's column, the part of a right run that would fill it."""
    sources: dict[str, str] = {}
    for grader in _graders(metric):
        if inner := getattr(grader, "metrics", None) or getattr(grader, "metric", None):
            sources |= label_sources(inner)
            continue
        columns = [column for label in grader.labels for column in _columns_read(label)]
        fields = grader.fields
        if grader.__name__ == "tool_calls":
            fields = ["tool_calls.name", "tool_calls.args"] if len(columns) == 2 else ["tool_calls"]
        sources |= zip(columns, fields, strict=False)
    return sources


def _columns_read(label: Label) -> list[str]:
    """A reader names the first column that it misses."""
    given: dict[str, Any] = {}
    while True:
        try:
            label(dspy.Example(given))
        except MissingLabel as missing:
            if missing.column not in given:
                given[missing.column] = ""
                continue
        except Exception:  # It is the user's own function, or it refuses an empty label.
            pass
        return list(given)


def fields_read(metric: Metric) -> list[str]:
    return [field for grader in _graders(metric) for field in grader.fields]


def unknown_field(metric: Metric, keys: Iterable[str]) -> str | None:
    """A field that the kit's graders in this metric read, and that is none of these keys."""
    known = tuple(f"{match_key(key)}." for key in keys)
    return next((field for field in fields_read(metric) if not f"{match_key(field)}.".startswith(known)), None)


def _graders(metric: Metric) -> list[Grader]:
    if isinstance(metric, Mapping):
        return [grader for one in metric.values() for grader in _graders(one)]
    return [metric] if isinstance(metric, Grader) else []
