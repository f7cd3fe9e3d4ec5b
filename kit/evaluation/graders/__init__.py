"""Ready-made metrics. Each works with `kit.evaluate`, `kit.compile` and every stock DSPy optimizer."""

from kit.evaluation.graders.answers import exact_match, f1, numeric, outside_state
from kit.evaluation.graders.base import Grader, Target, all_of, check_labels, mean_of, targets
from kit.evaluation.graders.conduct import path, tool_calls
from kit.evaluation.graders.judging import Agreement, Judge, judge
from kit.evaluation.graders.scoring import scorer
from kit.evaluation.graders.unlabelled import or_judge

__all__ = [
    "Agreement",
    "Grader",
    "Judge",
    "Target",
    "all_of",
    "check_labels",
    "exact_match",
    "f1",
    "judge",
    "mean_of",
    "numeric",
    "or_judge",
    "outside_state",
    "path",
    "scorer",
    "targets",
    "tool_calls",
]
