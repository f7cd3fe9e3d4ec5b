"""A finished row on its way back to the caller."""

from dataclasses import dataclass, field, fields
from typing import Any

import dspy

from kit.bridge.outcome import FinalState, Outcome, PredictorCall, Step
from kit.context import ToolCall
from kit.errors import Halt, KitError
from kit.evaluation.rows import Row
from kit.evaluation.runner import Job
from kit.models.usage import Call, Usage
from kit.temporal.payloads import Raised, portable, travels
from kit.temporal.rows.setup import Findings

_LEFT_OUT = ("example", "usage", "prediction", "outcome")
USE_RACE = "This optimizer grades in the caller. Use race, which grades on the workers, or compile without Temporal."


@dataclass
class Receipt:
    """What a row's history holds. `result` is None if it went to the coordinator, or if the row did not finish."""

    account: str
    attempt: str
    worker: str
    calls: list[Call]
    halt: Raised | None = None
    result: Result | None = None


@dataclass
class Result:
    row: dict[str, Any]
    outcome: dict[str, Any]
    findings: Findings
    traced: bool
    error: Raised | None = None
    unparsed: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, row: Row, outcome: Outcome, findings: Findings, *, traced: bool, scored: bool) -> Result:
        state = dict(row.prediction.items(include_dspy=True)) if row.prediction is not None else {}
        if not scored and (stuck := next((key for key, value in state.items() if not travels(value)), None)):
            raise Halt(KitError(f"The state key {stuck!r} holds a value that cannot leave its process. {USE_RACE}"))
        values = {each.name: getattr(row, each.name) for each in fields(row) if each.name not in _LEFT_OUT}
        result = cls(
            portable(values | {"usage": row.usage.to_dict(), "prediction": None if row.error else state}),
            {
                **portable({name: getattr(outcome, name) for name in ("steps", "tool_calls", "results", "crashed_in")}),
                "calls": [(*portable(call[:4]), *call[4:]) for call in outcome.calls],
                **({"context": outcome.context} if not scored and travels(outcome.context) else {}),
            },
            findings,
            traced,
        )
        if outcome.error:
            result._failed_with(outcome.error)
        return result

    def _failed_with(self, error: Exception) -> None:
        self.error = Raised.of(error)
        if isinstance(error, dspy.AdapterParseError):  # GEPA learns from these.
            tags = [info.json_schema_extra.get("kit_predictor") for info in error.signature.output_fields.values()]
            details = {name: getattr(error, name) for name in ("adapter_name", "lm_response", "parsed_result")}
            self.unparsed = {"predictor": tags[0], "outputs": list(error.signature.output_fields), **portable(details)}

    def as_outcome(self, program: Any) -> Outcome:
        sent = self.outcome
        outcome = Outcome(
            error=self._as_error(program.stand_ins) if self.error else None,
            crashed_in=sent["crashed_in"],
            steps=[Step(*step) for step in sent["steps"]],
            calls=[PredictorCall(*call) for call in sent["calls"]],
            tool_calls=[ToolCall(*call) for call in sent["tool_calls"]],
            results=sent.get("results", []),
            model_calls=self.row["calls"],
            usage=Usage.from_dict(self.row["usage"]),
            seconds=self.row["seconds"],
            context=sent.get("context", _LeftBehind()),
            program=program,
        )
        outcome.prediction = None if self.error else FinalState.of(self.row["prediction"], outcome)
        return outcome

    def as_row(self, job: Job, *, replayed: bool) -> Row:
        usage, outcome = self.row["usage"], self.as_outcome(job.program)
        cells = [Usage.from_dict(usage | {"breakdown": [cell | {"replayed": True}]}) for cell in usage["breakdown"]]
        own: dict[str, Any] = {"index": job.index, "usage": sum(cells, Usage()) if replayed else outcome.usage}
        return Row(example=job.example, outcome=outcome, **self.row | own | {"prediction": outcome.prediction})

    def _as_error(self, stand_ins: dict[str, dspy.Predict]) -> Exception:
        assert self.error
        error = self.error.revived()
        if self.unparsed:
            stand_in = stand_ins.get(self.unparsed["predictor"])
            signature = stand_in.signature if stand_in else dspy.Signature(f"-> {', '.join(self.unparsed['outputs'])}")
            vars(error).update(self.unparsed, signature=signature)
        return error


class _LeftBehind:
    """Stands for a row's context, which stayed on the worker."""

    def __getitem__(self, name: Any) -> Any:
        raise Halt(KitError(f"The metric reads the run's context, which cannot leave the worker. {USE_RACE}"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]
