"""Wrapping DSPy's predictor calls and batches. Edits that a DSPy callback makes never reach the model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import dspy
from dspy.adapters.utils import format_field_value as format_field_value
from dspy.adapters.utils import serialize_for_json as serialize_for_json
from dspy.utils.parallelizer import ParallelExecutor

from kit.private.patching import Plan, afollow, follow, patch

Work = Callable[[Any], Any]


def wrap_predictors(plan_for: Callable[[dspy.Predict, dict[str, Any]], Plan[dict[str, Any]] | None]) -> None:
    """Let `plan_for(predictor, kwargs)` edit each call's arguments, or return a plan of the calls to make instead."""

    @patch(dspy.Predict, "forward", takes=["kwargs"])
    def forward(original: Any, predictor: dspy.Predict, /, **kwargs: Any) -> Any:
        plan = plan_for(predictor, kwargs)
        return follow(plan, lambda edited: original(predictor, **edited)) if plan else original(predictor, **kwargs)

    @patch(dspy.Predict, "aforward", takes=["kwargs"])
    def aforward(original: Any, predictor: dspy.Predict, /, **kwargs: Any) -> Any:
        plan = plan_for(predictor, kwargs)
        return afollow(plan, lambda edited: original(predictor, **edited)) if plan else original(predictor, **kwargs)


def wrap_batches(wrap: Callable[[Work, Sequence[Any]], Work]) -> None:
    """Pass the function and the items of every batch through `wrap`, in the thread that starts it."""

    @patch(ParallelExecutor, "execute", takes=["function", "data"])
    def execute(original: Any, executor: ParallelExecutor, function: Work, data: Any) -> Any:
        return original(executor, wrap(function, data), data)


def share_refine_hint(signature: Any, reworded: Any) -> None:
    """Refine looks up a predictor's hint by its signature, which tuned instructions replace."""
    adapter = type(dspy.settings.adapter)
    if adapter.__module__ == "dspy.predict.refine":
        names = inspect.getclosurevars(inspect.unwrap(adapter.__call__)).nonlocals["signature2name"]
        names[reworded] = names.get(signature)


def mark_uncompiled(module: dspy.Module) -> None:
    """Stock optimizers refuse a student that another optimizer returned."""
    module._compiled = False
