"""An MLflow scorer or judge as a metric."""

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_openai_messages

from kit.bridge.cells import Cell, written_value
from kit.bridge.outcome import FinalState, Outcome, outcome_of
from kit.errors import KitError
from kit.evaluation.conversations.transcript import ROW, as_messages, transcript_of
from kit.evaluation.traces.columns import labels_of
from kit.tracking import scorers
from kit.tracking.scorers import Part, Verdict
from kit.values import digest, plain

Scores = Mapping[Any, float] | Callable[[Any], float] | None

_WORDS = {"yes": 1.0, "true": 1.0, "pass": 1.0, "no": 0.0, "false": 0.0, "fail": 0.0}
_FRUSTRATION = {"none": 1.0, "resolved": 0.5, "unresolved": 0.0}
_REPLY_KEYS = ("structured_response", "answer", "reply", "response", "output")


class ScorerMetric:
    """`read` picks the scorer's `outputs` from a prediction. `scores` turns its values into scores from 0 to 1."""

    def __init__(self, scorer: Any, read: Callable[[Any], Any] | None = None, scores: Scores = None) -> None:
        self.__name__, self.scorer = scorer.name, scorer
        self._read, self._scores = read, scores
        self.takes = scorers.arguments_of(scorer)

    def __call__(self, example: Any, prediction: Any) -> dict[str, Any]:
        inputs = _as_data({name: value for name, value in example.inputs().items() if name != ROW})
        state = _as_data(dict(prediction.items())) if hasattr(prediction, "items") else prediction
        is_judge = scorers.is_judge(self.scorer)
        outputs = _as_data(self._read(prediction)) if self._read else reply_of(state, inputs) if is_judge else state
        offered = {
            "inputs": lambda: inputs,
            "outputs": lambda: outputs,
            "expectations": lambda: _expectations(example, state, is_judge),
            "trace": lambda: _trace(inputs, outputs, prediction),
            "session": lambda: _session(inputs, outputs, prediction),
        }
        # MLflow's own judges use expectations where there are some, without saying that they need them.
        takes = self.takes | ({"expectations"} if hasattr(self.scorer, "required_columns") else set())
        verdicts = scorers.run_scorer(self.scorer, **{name: make() for name, make in offered.items() if name in takes})
        return self._result([verdict for verdict in verdicts if verdict.value is not None])

    def _result(self, verdicts: list[Verdict]) -> dict[str, Any]:
        if not verdicts:
            raise KitError("It gave no value. A row that is not scored can be neither right nor wrong.")
        feedback = "\n".join(dict.fromkeys(verdict.rationale for verdict in verdicts if verdict.rationale)) or None
        if len(verdicts) == 1:
            return {"score": self._score(verdicts[0].value), "feedback": feedback}
        names = [verdict.name for verdict in verdicts]
        if len(set(names)) < len(names) or {"score", "feedback"} & set(names):
            names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
        parts = {name: self._score(verdict.value) for name, verdict in zip(names, verdicts, strict=True)}
        return parts | {"feedback": feedback}

    def _score(self, value: Any) -> Any:
        if callable(self._scores):
            return self._scores(value)
        if self._scores and not isinstance(value, list | dict) and value in self._scores:
            return self._scores[value]
        words = _FRUSTRATION if type(self.scorer).__name__ == "UserFrustration" else _WORDS
        score = words.get(value.strip().lower()) if isinstance(value, str) else value
        if not (isinstance(score, int | float) and 0 <= score <= 1):
            mend = "Say what it is worth with `kit.graders.scorer(scorer, scores=...)`, a dict or a function."
            raise KitError(f"Its value {value!r:.80} is no score from 0 to 1. {mend}")
        return score


def named(metric: Any) -> Any:
    """A list of scorers, as MLflow takes them, by their names. Any other metric as it is."""
    if not (isinstance(metric, list | tuple) and metric and all(map(scorers.is_scorer, metric))):
        return metric
    if len(by_name := {scorer.name: scorer for scorer in metric}) < len(metric):
        raise KitError("Two scorers have the same name. Give each its own `name=`.")
    return by_name


def adapted(metric: Any) -> Any:
    return ScorerMetric(metric) if scorers.is_scorer(metric) else named(metric)


def needs_no_label(metric: Any) -> bool:
    found = adapted(getattr(metric, "scorer", metric))
    return isinstance(found, ScorerMetric) and not any(name.startswith(("expect", "guide")) for name in found.takes)


def reply_of(state: Any, inputs: Mapping[str, Any]) -> Any:
    """What the user got, where no field says so: the one thing that the run made, or else all that it made."""
    if not isinstance(state, Mapping):
        return state
    made = {name: value for name, value in state.items() if value is not None and value != inputs.get(name)}
    if key := next((key for key in _REPLY_KEYS if key in made), None):
        return made[key]
    if (messages := as_messages(state.get("messages") or [])) and messages[-1].type != "human":
        return str(messages[-1].text)
    return next(iter(made.values())) if len(made) == 1 else made


def _as_data(value: Any) -> Any:
    """As JSON would hold it, with messages in the form that MLflow's judges read."""
    if isinstance(value, dict):
        return {name: _as_data(item) for name, item in value.items()}
    if isinstance(value, list) and value and all(isinstance(item, BaseMessage) for item in value):
        return convert_to_openai_messages(value)
    return plain(value)


def _expectations(example: Any, state: Any, is_judge: bool) -> dict[str, Any]:
    labels = {n: plain(written_value(v) if isinstance(v, Cell) else v) for n, v in labels_of(example).items()}
    if is_judge and not labels.keys() & {"expected_response", "expected_facts"}:
        names = [name for name in labels if name == "answer" or len(labels) == 1 or name in state]
        if len(names) == 1 and names[0] not in ("guidelines", "expected_tool_calls"):
            labels["expected_response"] = labels[names[0]]
    return labels


def _trace(inputs: Any, outputs: Any, prediction: Any) -> Any:
    outcome = outcome_of(prediction) if isinstance(prediction, FinalState) else Outcome()
    parts = [Part(step.node, "CHAIN", step.state, step.update) for step in outcome.steps]
    parts += [Part(call.name, "LLM", call.inputs, call.outputs) for call in outcome.calls]
    parts += [Part(*result) for result in outcome.results]
    return scorers.trace_of(Part("LangGraph", "CHAIN", inputs, outputs), parts, digest(inputs), 0, outcome.seconds)


def _session(inputs: Any, outputs: Any, prediction: Any) -> list[Any]:
    """A trace for each of the user's turns."""
    turns: list[list[BaseMessage]] = []
    for message in transcript_of(prediction) or as_messages(prediction.get("messages") or []):
        if message.type == "human":
            turns.append([])
        for turn in turns[-1:]:
            turn.append(message)
    traces = []
    for number, turn in enumerate(turns):
        calls = {call["id"]: call for message in turn for call in getattr(message, "tool_calls", ())}
        results = [(calls[m.tool_call_id], m) for m in turn if isinstance(m, ToolMessage) and m.tool_call_id in calls]
        tools = [Part(call["name"], "TOOL", call["args"], str(result.text)) for call, result in results]
        reply = "\n".join(message.text for message in turn if message.type == "ai" and message.text)
        root = Part("LangGraph", "CHAIN", _as_data({"messages": turn[:1]}), reply)
        traces.append(scorers.trace_of(root, tools, digest(inputs), number))
    return traces or [_trace(inputs, outputs, prediction)]
