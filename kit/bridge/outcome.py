"""How a row's run ended, and what happened on the way."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy

from kit.context import ToolCall
from kit.errors import KitError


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
    model_call: Any = None  # Kept only when an evaluation asks for it.
    continued: bool = False  # A later call of the same agent holds this one among its steps.
    by_shortcut: bool = False


@dataclass
class Outcome:
    """It has a `prediction` or an `error`. Steps and calls are those that counted, in an order free of timing."""

    prediction: Any = None
    error: Exception | None = None
    crashed_in: str | None = None
    paused: bool = False
    steps: list[Step] = field(default_factory=list)
    calls: list[PredictorCall] = field(default_factory=list)
    observed: list[Any] = field(
        default_factory=list
    )  # Every call, whether or not it counted; for discovery and training.
    tool_calls: list[ToolCall] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # Of tools and retrievers; kept for MLflow's scorers.
    model_calls: list[Any] = field(default_factory=list)  # Kept only when an evaluation asks for them.
    usage: Any = None  # A `Usage`, once the row has run.
    seconds: float = 0.0
    context: Any = None
    sandbox: Any = None
    program: Any = None
    wrong_step: Step | None = None  # The first whose check failed, once the row is graded.
    trace_id: str | None = None  # Set where the grading is left to an optimizer.

    @property
    def path(self) -> list[str]:
        return [step.node for step in self.steps]

    def whole_calls(self) -> list[PredictorCall]:
        """Those that can become demos. Of an agent's turn that is the last, which shows the rest."""
        return [call for call in self.calls if call.name and not call.continued]

    def trace(self) -> list[tuple[dspy.Predict, dict[str, Any], dspy.Prediction]]:
        """The calls as DSPy's optimizers know them: as calls of the program's own predictors."""
        stand_ins = getattr(self.program, "stand_ins", None)
        predictors = dict(self.program.named_predictors()) if stand_ins is None else stand_ins
        calls = (call for call in self.whole_calls() if call.name in predictors and not call.by_shortcut)
        return [(predictors[call.name], call.inputs, call.outputs) for call in calls]

    def __deepcopy__(self, memo: dict[int, Any]) -> Outcome:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Left out when its prediction is pickled, since it holds the live graph."""
        return type(None), ()


class FinalState(dspy.Prediction):
    """A graph's state at the end of a run. DSPy hands a metric nothing else, so it leads back to the outcome."""

    _outcome: Outcome | None = None  # Any other name would hide a state key.

    @classmethod
    def of(cls, values: dict[str, Any], outcome: Outcome) -> FinalState:
        state = cls(values)
        state._outcome = outcome
        return state

    def without_outcome(self) -> dspy.Prediction:
        return dspy.Prediction(dict(self.items(include_dspy=True)))


def outcome_of(prediction: Any) -> Outcome:
    """The outcome of the run that returned this prediction."""
    if not (isinstance(prediction, FinalState) and prediction._outcome):
        raise KitError("This prediction did not come from a graph, so it has no path. Evaluate a graph instead.")
    return prediction._outcome
