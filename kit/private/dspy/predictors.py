"""Wrapping every predictor call."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import dspy

Around = Callable[[dspy.Predict, dict[str, Any]], AbstractContextManager[list[dspy.Prediction]] | None]


@functools.cache
def wrap_predictors(around: Around) -> None:
    """Run every predictor call inside `around(predictor, kwargs)`, which may edit `kwargs` or return None.

    The context manager yields a list, which receives the prediction.
    """
    forward, aforward = dspy.Predict.forward, dspy.Predict.aforward

    @functools.wraps(forward)
    def bound_forward(self: dspy.Predict, **kwargs: Any) -> dspy.Prediction:
        if (scope := around(self, kwargs)) is None:
            return forward(self, **kwargs)
        with scope as results:
            results.append(forward(self, **kwargs))
        return results[0]

    @functools.wraps(aforward)
    async def bound_aforward(self: dspy.Predict, **kwargs: Any) -> dspy.Prediction:
        if (scope := around(self, kwargs)) is None:
            return await aforward(self, **kwargs)
        with scope as results:
            results.append(await aforward(self, **kwargs))
        return results[0]

    dspy.Predict.forward, dspy.Predict.aforward = bound_forward, bound_aforward


def share_refine_hint(signature: Any, reworded: Any) -> None:
    """Refine looks up a predictor's hint by its signature, which tuned instructions replace."""
    adapter = type(dspy.settings.adapter)
    if adapter.__module__ == "dspy.predict.refine":
        names = inspect.getclosurevars(inspect.unwrap(adapter.__call__)).nonlocals["signature2name"]
        names[reworded] = names.get(signature)


def attach(prediction: Any, value: Any) -> None:
    """Keep a value on a prediction without making it a field: DSPy stores only underscored names that way."""
    prediction._kit_attachment = value


def attached(prediction: Any) -> Any:
    return getattr(prediction, "_kit_attachment", None)


def mark_uncompiled(module: dspy.Module) -> None:
    """Stock optimizers refuse a student that another optimizer returned."""
    module._compiled = False
