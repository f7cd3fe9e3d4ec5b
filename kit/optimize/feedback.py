"""Feedback for GEPA that speaks of the node being rewritten, not only of the final answer."""

from collections.abc import Callable
from typing import Any

import dspy

from kit.bridge.outcome import Outcome, outcome_of
from kit.evaluation.metric import PASS_MARK
from kit.evaluation.runner import Checks, first_wrong_step


def with_node_feedback(metric: Callable[..., Any], checks: Checks | None) -> Callable[..., Any]:
    def per_node(
        example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
    ) -> Any:
        result = metric(example, prediction, trace, pred_name, pred_trace)
        if pred_name is None:
            return result
        lines = [result.feedback or f"The run scored {result.score:.2f}. Expected: {dict(example.labels().items())}."]
        lines += _about_node(example, outcome_of(prediction), pred_name, checks or {}, result.score >= PASS_MARK)
        return dspy.Prediction(score=result.score, feedback="\n".join(lines))

    return per_node


def _about_node(example: dspy.Example, outcome: Outcome, predictor: str, checks: Checks, passed: bool) -> list[str]:
    node = next((call.node for call in outcome.calls if call.name == predictor), None)
    if node not in outcome.path:
        return []
    lines = [f"This is the step {node!r} of the run {' > '.join(outcome.path)}."]
    wrong = None if passed else first_wrong_step(checks, example, outcome)
    if wrong == node:
        lines.append(f"It was the first step to go wrong. {checks[node].__doc__ or ''}".strip())
    elif wrong:
        lines.append(f"The first step to go wrong was {wrong!r}, not this one.")
    later = outcome.steps[outcome.path.index(node) + 1 :]
    return lines + [f"Next, {step.node!r} gave: {step.update!r:.400}" for step in later[:2]]
