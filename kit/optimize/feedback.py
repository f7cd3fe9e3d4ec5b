"""Feedback for GEPA that speaks of the node being rewritten, not only of the final answer."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import dspy

from kit.bridge.outcome import Outcome, outcome_of
from kit.evaluation.metric import PASS_MARK
from kit.evaluation.runner import Checks, first_wrong_step
from kit.optimize.gepa_policy import RacingGEPA
from kit.optimize.media import Media, is_media_type, media_in, uri_of, with_placeholders, with_uris
from kit.optimize.reflection import THOROUGH, reword

_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}=*")  # Left where DSPy wrote out a value that held media.


class NodeGEPA(RacingGEPA):
    """GEPA with feedback for each node. Where a task has images, audio or files, the reflection model gets them."""

    def __init__(self, metric: Callable[..., Any], checks: Checks | None, **options: Any) -> None:
        super().__init__(self._feedback, **options)
        self._metric, self._checks, self._attaches = metric, checks or {}, False

    def compile(self, student: dspy.Module, *, trainset: Any, teacher: Any = None, valset: Any = None) -> dspy.Module:
        fields = [field for predictor in student.predictors() for field in predictor.signature.fields.values()]
        self._attaches = any(is_media_type(field.annotation) for field in fields) or any(map(media_in, trainset))
        if self._attaches:  # DSPy's own proposer writes some of them out as text.
            self.custom_instruction_proposer = self._propose
        return super().compile(student, trainset=trainset, teacher=teacher, valset=valset)

    def _feedback(
        self, example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
    ) -> Any:
        result = self._metric(example, prediction, trace, pred_name, pred_trace)
        if pred_name is None:
            return result
        media: list[Media] = []
        expected = dict(example.labels().items())
        said = result.feedback or f"The run scored {result.score:.2f}. Expected: {with_placeholders(expected, media)}."
        lines = [with_placeholders(said, media)]
        lines += _about_node(example, outcome_of(prediction), pred_name, self._checks, result.score >= PASS_MARK, media)
        text = "\n".join(lines)
        if self._attaches:
            # Feedback is text, so media travel in it as data URIs, which `_propose` takes out again.
            text = with_uris(text, media)
            if given := media_in([inputs for _, inputs, _ in pred_trace or ()]):
                text += f"\nThe step's inputs held: {' '.join(map(uri_of, given))}"
        return dspy.Prediction(score=result.score, feedback=text)

    def _propose(
        self, candidate: Mapping[str, str], reflective_dataset: Mapping[str, Any], components_to_update: list[str]
    ) -> dict[str, str]:
        proposed = {}
        for name in filter(reflective_dataset.__contains__, components_to_update):
            media: list[Media] = []
            runs = with_placeholders(reflective_dataset[name], media)
            fields = f"{', '.join(runs[0]['Inputs'])} -> its outputs"
            text = _BASE64.sub("...", "\n\n".join("\n".join(f"{k}: {v}" for k, v in run.items()) for run in runs))
            about = {"current_instructions": candidate[name], "step_fields": fields, "style": THOROUGH}
            proposed[name] = reword(self.reflection_lm, media, **about, runs=text) or candidate[name]
        return proposed


def _about_node(
    example: dspy.Example, outcome: Outcome, predictor: str, checks: Checks, passed: bool, media: list[Media]
) -> list[str]:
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
    return lines + [f"Next, {step.node!r} gave: {with_placeholders(step.update, media)!r:.400}" for step in later[:2]]
