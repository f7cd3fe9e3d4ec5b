"""An MLflow scorer that grades one field, or whose values are no scores from 0 to 1. Any other needs no wrapping."""

from typing import Any

from kit.evaluation.graders.base import Grader
from kit.evaluation.graders.fields import output
from kit.evaluation.metric import MetricError, grade
from kit.evaluation.scorers import ScorerMetric, Scores
from kit.tracking.scorers import is_scorer


class Scorer(Grader):
    """The scorer's `outputs` are `field`. `scores` is a dict or a function from each of its values to a score."""

    def __init__(self, scorer: Any, field: str | None = None, *, scores: Scores = None) -> None:
        if not is_scorer(scorer):
            raise MetricError(f"{scorer!r:.80} is no MLflow scorer. Pass an instance, such as `Correctness()`.")
        metric = ScorerMetric(scorer, (lambda prediction: output(prediction, field)) if field else None, scores)
        super().__init__(scorer.name, lambda *run: grade(metric, *run), fields=[field] if field else [])
        self.scorer = scorer


scorer = Scorer
