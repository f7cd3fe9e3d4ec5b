"""Wrapping every predictor call, and carrying a run's context into batches."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any

import dspy
from dspy.utils.parallelizer import ParallelExecutor

# Inside `.batch()` or `dspy.Parallel`: when the batch began and the item's index, for each enclosing batch.
lane: ContextVar[tuple[int, ...]] = ContextVar("kit_lane", default=())
tickets = count()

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


@functools.cache
def carry_context_into_batches(wanted: Callable[[], bool]) -> None:
    """While `wanted()`, give DSPy's worker threads the caller's context variables, LangGraph's config among them."""
    execute = ParallelExecutor.execute

    @functools.wraps(execute)
    def execute_in_context(self: ParallelExecutor, function: Callable[[Any], Any], data: Any) -> list[Any]:
        caller = copy_context() if wanted() else {}
        began = (*lane.get(), next(tickets))
        positions = {id(item): index for index, item in enumerate(data)}

        def run(item: Any) -> Any:
            worker = copy_context()
            for variable, value in caller.items():
                if variable not in worker:
                    variable.set(value)
            lane.set((*began, positions.get(id(item), 0)))
            return function(item)

        return execute(self, lambda item: copy_context().run(run, item), data)

    ParallelExecutor.execute = execute_in_context


def attach(prediction: Any, value: Any) -> None:
    """Keep a value on a prediction without making it a field: DSPy stores only underscored names that way."""
    prediction._kit_attachment = value


def attached(prediction: Any) -> Any:
    return getattr(prediction, "_kit_attachment", None)


def mark_uncompiled(module: dspy.Module) -> None:
    """Stock optimizers refuse a student that another optimizer returned."""
    module._compiled = False
