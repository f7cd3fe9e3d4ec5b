"""Rows from traces that have no label, such as a thumbs-down that nobody corrected. Only a judge can grade them."""

from collections.abc import Mapping
from typing import Any

import dspy

from kit.errors import KitError
from kit.evaluation import scorers, wording
from kit.evaluation.graders.base import Grader, fields_read, labels_read, targets
from kit.evaluation.graders.fields import Label, MissingLabel
from kit.evaluation.graders.judging import Judge
from kit.evaluation.metric import Grade, Metric, grade, metric_name
from kit.evaluation.traces.columns import is_from_trace, labels_of

_MEND = "To use them, write the metric as `kit.graders.or_judge(metric, judge)`."


class OrJudge(Grader):
    """`metric` for the rows that have its label, and `judge`, which may be any metric, for the others."""

    def __init__(self, metric: Metric, judge: Metric) -> None:
        self.__name__ = f"{metric_name(metric)} or {metric_name(judge)}"
        self.metric, self.judge = metric, judge
        self.labels = [self._where_used(part, label) for part in (metric, judge) for label in labels_read(part)]
        self.fields = fields_read(metric) + fields_read(judge)
        self.targets = lambda example: targets(self._part(example), example)

    def _part(self, example: dspy.Example) -> Metric:
        is_labelled = not _missing(self.metric, example) and any(v is not None for v in labels_of(example).values())
        return self.metric if is_labelled else self.judge

    def _where_used(self, part: Metric, label: Label) -> Label:
        return lambda example: label(example) if self._part(example) is part else None

    def _grade(self, example: Any, prediction: Any, *context: Any) -> Grade:
        return grade(self._part(example), example, prediction, *context)


or_judge = OrJudge


def gradable(metric: Metric, rows: list[dspy.Example], name: str) -> tuple[list[dspy.Example], list[str]]:
    """The rows that the metric can grade, and a note that counts the others."""
    can_judge = _can_judge(metric)
    kept = [r for r in rows if not is_from_trace(r) or (not _missing(metric, r) and (labels_of(r) or can_judge))]
    if len(kept) == len(rows):
        return rows, []
    if not kept:
        reason = f"{missing} " if (missing := _missing(metric, rows[0])) else ""
        raise KitError(f"No row of {name} has a label that the metric reads. {reason}{_MEND}")
    return kept, [f"Left out {wording.count(len(rows) - len(kept), 'row')} of {name}, for want of a label. {_MEND}"]


def _missing(metric: Metric, example: dspy.Example) -> MissingLabel | None:
    for label in labels_read(metric):
        try:
            label(example)
        except MissingLabel as missing:
            return missing
        except Exception:  # `check_labels` explains it.
            continue
    return None


def _can_judge(metric: Metric) -> bool:
    """A function of the user's own may read any label, so it is not taken for a judge."""
    parts = getattr(metric, "metrics", scorers.named(metric))
    if isinstance(parts, Mapping):
        need_no_label = (_can_judge(part) or isinstance(part, Grader) for part in parts.values())
        return any(map(_can_judge, parts.values())) and all(need_no_label)
    return isinstance(metric, Judge | OrJudge) or scorers.needs_no_label(metric)
