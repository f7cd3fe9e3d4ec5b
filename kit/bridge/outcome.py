"""What happened during a run, beside its final state."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy

from kit.context import ToolCall
from kit.errors import KitError
from kit.models.usage import Call
from kit.private.dspy.predictors import attached


class Step(NamedTuple):
    """One run of a node: the state that it read and the update that it returned."""

    node: str
    state: Any
    update: Any


class PredictorCall(NamedTuple):
    name: str
    node: str
    inputs: dict[str, Any]
    outputs: dspy.Prediction
    model_call: Call | None = None  # Kept only when an evaluation asks for it.


@dataclass
class Outcome:
    """The attempts that counted, in an order that does not depend on timing."""

    steps: list[Step] = field(default_factory=list)
    calls: list[PredictorCall] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    crashed_in: str | None = None
    context: Any = None
    program: Any = None
    discarded: list[Call] = field(default_factory=list)

    @property
    def path(self) -> list[str]:
        return [step.node for step in self.steps]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Outcome":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Left out when its prediction is pickled, since it holds the live graph."""
        return type(None), ()


def outcome_of(prediction: Any) -> Outcome:
    """The outcome of the run that returned this prediction."""
    if not isinstance(outcome := attached(prediction), Outcome):
        raise KitError("This prediction did not come from a graph, so it has no path. Evaluate a graph instead.")
    return outcome
