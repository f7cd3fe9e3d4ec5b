"""What graders share: the calling convention, reading labels and outputs, and combining scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import dspy
from langchain_core.messages import BaseMessage

from kit.evaluation.formats.common import match_key
from kit.evaluation.metric import Grade, Metric, MetricError, Score, UnsetField, grade, merge

Label = Callable[[dspy.Example], Any]
Expected = str | Label
"""The name of the column that holds the label, or a function from the example to the label."""


class Grader:
    """A metric made from `check(example, prediction)`.

    `labels` are the readers of the labels that it needs, and `fields` the keys that it reads of the final state.
    """

    def __init__(
        self, name: str, check: Callable[[Any, Any], Grade], labels: Sequence[Label] = (), fields: Sequence[str] = ()
    ) -> None:
        self.__name__ = name
        self.check = check
        self.labels = labels
        self.fields = fields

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
        self.labels = [label for grader in _graders(metrics) for label in grader.labels]
        self.fields = fields_read(metrics)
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
    labels = [label for grader in _graders(metric) for label in grader.labels]
    for number, example in enumerate(examples, 1):
        for label in labels:
            try:
                label(example)
            except Exception as error:
                raise MetricError(f"Cannot read the label of row {number}: {error}") from error


def fields_read(metric: Metric) -> list[str]:
    return [field for grader in _graders(metric) for field in grader.fields]


def unknown_field(metric: Metric, keys: Iterable[str]) -> str | None:
    """A field that the kit's graders in this metric read, and that is none of these keys."""
    known = set(map(match_key, keys))
    return next((field for field in fields_read(metric) if match_key(field) not in known), None)


def label_reader(expected: Expected) -> Label:
    if callable(expected):
        return expected

    def read(example: dspy.Example) -> Any:
        column = _find(example, expected)
        if column is None:
            columns = ", ".join(example.keys())
            mend = "Name the label's column with `expected=`, or as --metric exact:FIELD=COLUMN."
            raise MetricError(f"The example has no {expected!r}, only: {columns}. {mend}")
        return example[column]

    return read


def output(prediction: Any, field: str) -> Any:
    """A field of the final state. Of a conversation, that is the text of its last message."""
    key = _find(prediction, field)
    if key is None or prediction[key] is None:
        present = ", ".join(name for name, value in prediction.items() if value is not None) or "nothing"
        raise UnsetField(f"The run did not set {field!r}. It set: {present}.", field)
    value = prediction[key]
    last = value[-1] if isinstance(value, list) and value else value
    return str(last.text) if isinstance(last, BaseMessage) else value


def _find(row: Any, name: str) -> str | None:
    return name if name in row else next((key for key in row if match_key(key) == match_key(name)), None)


def _graders(metric: Metric) -> list[Grader]:
    if isinstance(metric, Mapping):
        return [grader for one in metric.values() for grader in _graders(one)]
    return [metric] if isinstance(metric, Grader) else []
