"""One way to call every kind of DSPy metric, and one metric for every optimizer's calling convention."""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import dspy
import numpy

from kit import context
from kit.errors import Halt, KitError
from kit.evaluation import scorers
from kit.evaluation.traces.columns import complaint
from kit.runtime.loop import wait_for_users
from kit.values import signature_of

Metric = Callable[..., Any] | Mapping[str, "Metric"]

PASS_MARK = 0.8
"""The least score of a run that is good enough to learn from. DSPy itself takes any score above zero."""


class MetricError(KitError):
    """The metric raised, or returned something that is not a score from 0 to 1."""


class UnsetField(MetricError):
    """The metric read a field that this prediction lacks: a typo, or a branch that never set it."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Grade:
    score: float
    parts: dict[str, float] = field(default_factory=dict)
    feedback: str | None = None
    weakest: float = field(default=1.0, compare=False)
    """The lowest of the scores that were combined into this one. Parts that are only reported do not count."""


def worth_learning(result: Grade, threshold: float = PASS_MARK) -> bool:
    """Whether a run may become a demo. A good mean is not enough: the step behind a failed part would be copied too."""
    return min(result.score, result.weakest) >= threshold


class Score(float):
    """A float that carries its `Grade`, and is true only if worth learning from, as bootstrapping tests."""

    grade: Grade

    @classmethod
    def of(cls, grade: Grade) -> Score:
        score = cls(grade.score)
        score.grade = grade
        return score

    def __bool__(self) -> bool:
        return worth_learning(self.grade)


def default_judge() -> Any:
    """The model for a metric's own calls: DSPy's configured one, and the model under test only if there is no other."""
    return dspy.settings.lm or context.current().lm


@contextmanager
def judged_by(lm: Any) -> Iterator[None]:
    """Keep a model that stands in for the program's, such as `lm=` or a teacher, from answering for a metric too."""
    if context.current().lm is None and (lm is None or lm is dspy.settings.lm):
        yield
        return
    with dspy.context(lm=lm or default_judge()), context.using(lm=None):
        yield


def grade(
    metric: Metric,
    example: Any,
    prediction: Any,
    trace: Any = None,
    pred_name: str | None = None,
    pred_trace: Any = None,
) -> Grade:
    """Score one run. Several named metrics give their mean, with each as a part."""
    metric = scorers.adapted(metric)
    if isinstance(metric, Mapping):
        return merge(
            {name: grade(one, example, prediction, trace, pred_name, pred_trace) for name, one in metric.items()}
        )
    name = metric_name(metric)
    if not callable(metric):
        raise MetricError(f"The metric must be a function of (example, prediction), not {metric!r}.")
    try:
        args, kwargs = _arguments(metric, trace, pred_name, pred_trace)
        with judged_by(None):
            value = metric(example, prediction, *args, **kwargs)
            if inspect.iscoroutine(value):
                value = wait_for_users(value)
    except MetricError:
        raise
    except Exception as error:
        raise _explained(error, name, prediction) from error
    result, said = _read(value, name), complaint(example)
    if said and result.score < 1 and said not in (result.feedback or ""):
        return replace(result, feedback=f"{result.feedback or ''} {said}".strip())
    return result


def merge(grades: Mapping[str, Grade], total: Callable[[list[float]], float] = fmean) -> Grade:
    if not grades:
        raise MetricError("There is no metric to score with. Give at least one.")
    parts = {name: one.score for name, one in grades.items()}
    parts |= {f"{name}.{part}": score for name, one in grades.items() for part, score in one.parts.items()}
    feedback = "\n".join(f"{name}: {one.feedback}" for name, one in grades.items() if one.feedback)
    weakest = min(min(one.score, one.weakest) for one in grades.values())
    return Grade(total([one.score for one in grades.values()]), parts, feedback or None, weakest)


def for_optimizer(metric: Metric, threshold: float = PASS_MARK) -> Callable[..., Any]:
    """The metric in a form that every DSPy optimizer can call.

    Bootstrapping gets whether the run is worth learning from; `Evaluate`, MIPROv2, SIMBA and GEPA get the score with
    its feedback. A broken metric raises `Halt`, since the optimizers would count an `Exception` as a wrong answer.
    """
    judge = default_judge()  # Bootstrapping calls the metric under the teacher's settings.

    def adapted(
        example: Any, prediction: Any, trace: Any = None, pred_name: str | None = None, pred_trace: Any = None
    ) -> Any:
        try:
            with judged_by(judge):
                failed = prediction is None
                result = Grade(0.0) if failed else grade(metric, example, prediction, trace, pred_name, pred_trace)
        except UnsetField as error:
            result = Grade(0.0, feedback=f"The run did not set {error.field!r}.")
        except MetricError as error:
            raise Halt(error) from error
        if trace is not None and pred_name is None:
            return worth_learning(result, threshold)
        return dspy.Prediction(score=result.score, feedback=result.feedback)

    adapted.__name__ = metric_name(metric)
    return adapted


def metric_name(metric: Metric) -> str:
    metric = scorers.adapted(metric)
    if isinstance(metric, Mapping):
        return "+".join(metric)
    return getattr(metric, "__name__", type(metric).__name__)


def _arguments(
    metric: Callable[..., Any], trace: Any, pred_name: str | None, pred_trace: Any
) -> tuple[list[Any], dict[str, Any]]:
    """What this metric takes after the example and the prediction."""
    function = metric.forward if isinstance(metric, dspy.Module) else metric
    parameters = list(signature_of(function).parameters.values())[2:]
    names = {parameter.name for parameter in parameters}
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    # To a metric that knows nothing of GEPA's call, a trace would mean bootstrapping.
    if pred_name is not None and "pred_name" not in names and len(required) < 2:
        trace = None
    offered = {"trace": trace, "pred_name": pred_name, "pred_trace": pred_trace}
    args = []
    for parameter, (name, value) in zip(parameters, offered.items(), strict=False):
        # An optional parameter of another name is the metric's own setting, unless it holds the trace's usual None.
        ours = (
            parameter.name == name
            or parameter.default is parameter.empty
            or (name == "trace" and parameter.default is None)
        )
        if not ours or parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            break
        args.append(value)
    return args, {name: value for name, value in list(offered.items())[len(args) :] if name in names}


def _explained(error: Exception, name: str, prediction: Any) -> MetricError:
    if isinstance(error, AttributeError) and isinstance(prediction, dspy.Example) and error.obj is prediction:
        return _unset(name, str(error.name), prediction)
    if isinstance(error, KeyError) and _raised_by(error, prediction):
        return _unset(name, str(error.args[0]), prediction)
    return MetricError(f"The metric {name} raised {type(error).__name__}: {error}")


def _raised_by(error: Exception, prediction: Any) -> bool:
    innermost = inspect.getinnerframes(error.__traceback__, context=0)[-1]  # type: ignore[arg-type]
    return prediction is not None and innermost.frame.f_locals.get("self") is prediction


def _unset(name: str, missing: str, prediction: Any) -> UnsetField:
    fields = ", ".join(prediction.keys()) or "none"
    return UnsetField(f"The metric {name} read {missing!r}, but the prediction's fields are: {fields}.", missing)


def _read(value: Any, name: str) -> Grade:
    if isinstance(value, Score):
        value = value.grade
    if isinstance(value, Grade):
        return replace(value, score=_number(value.score, name))
    if not isinstance(value, Mapping | dspy.Example):
        return Grade(_number(value, name))
    fields = dict(value.items())
    feedback = fields.pop("feedback", None)
    feedback = None if feedback is None else str(feedback)
    if "score" in fields:
        main = _read(fields.pop("score"), name)
        fields |= fields.pop("objective_scores", None) or {}
        parts = {part: float(score) for part, score in fields.items() if _is_number(score) and 0 <= score <= 1}
        return replace(main, parts=main.parts | parts, feedback=feedback or main.feedback)
    if not fields:
        raise MetricError(f"The metric {name} returned no score. Return a bool or a number from 0 to 1.")
    merged = merge({part: _read(score, f"{name} (part {part})") for part, score in fields.items()})
    return replace(merged, feedback=feedback or merged.feedback)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | numpy.bool_)


def _number(value: Any, name: str) -> float:
    # A sum of weights can miss 1 by a rounding error.
    if not _is_number(value) or not -1e-9 <= value <= 1 + 1e-9:
        raise MetricError(f"The metric {name} returned {value!r:.80}. Return a bool or a number from 0 to 1.")
    return min(max(float(value), 0.0), 1.0)
