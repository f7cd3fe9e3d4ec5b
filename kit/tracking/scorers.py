"""MLflow's scorers, judges and evaluation data sets. MLflow is imported only by those who already have one of them."""

import sys
import uuid
from base64 import b64encode
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kit.tracking.text import to_json
from kit.values import signature_of

if TYPE_CHECKING:
    from mlflow.entities import Trace


class Verdict(NamedTuple):
    name: str
    value: Any
    rationale: str | None


class Part(NamedTuple):
    """A span of a trace that is made for a scorer."""

    name: str
    kind: str
    inputs: Any
    outputs: Any


def scorers_in_use() -> bool:
    return "mlflow.genai.scorers.base" in sys.modules


def is_scorer(value: Any) -> bool:
    return scorers_in_use() and isinstance(value, getattr(sys.modules["mlflow.genai.scorers.base"], "Scorer", ()))


def is_judge(scorer: Any) -> bool:
    """One of MLflow's own, or one from `make_judge`: it reads the output as text."""
    return hasattr(scorer, "get_input_fields")


def is_dataset(value: Any) -> bool:
    return hasattr(value, "to_df") and hasattr(value, "dataset_id")


def arguments_of(scorer: Any) -> set[str]:
    """Which of inputs, outputs, expectations, trace and session it needs."""
    if scorer.is_session_level_scorer:
        return {"session"} | ({"expectations"} & set(getattr(scorer, "template_variables", ())))
    if is_judge(scorer):
        return {field.name for field in scorer.get_input_fields()} | set(getattr(scorer, "required_columns", ()))
    return set(signature_of(scorer.__call__).parameters)


def run_scorer(scorer: Any, **arguments: Any) -> list[Verdict]:
    """Raises where the scorer reports an error, which says nothing of the graph."""
    result, verdicts = scorer.run(**arguments), []
    for each in result if isinstance(result, list) else [result]:
        if error := getattr(each, "error", None):
            raise RuntimeError(f"{error.error_code}: {error.error_message}")
        is_feedback = hasattr(each, "rationale")
        verdicts.append(Verdict(each.name, each.value, each.rationale) if is_feedback else Verdict("", each, None))
    return verdicts


def trace_of(root: Part, parts: Sequence[Part], session: str, turn: int = 0, seconds: float = 0) -> Trace:
    """A trace in memory. The row's own is still open while it is graded, and with tracking off there is none."""
    from mlflow.entities import Span, Trace, TraceData, TraceInfo, TraceLocation, TraceState

    trace_id = uuid.uuid4()

    def span(number: int, part: Part) -> Span:
        attributes = {"traceRequestId": f"tr-{trace_id.hex}", "spanType": part.kind}
        attributes |= {"spanInputs": part.inputs, "spanOutputs": part.outputs}
        return Span.from_dict(
            {
                "trace_id": b64encode(trace_id.bytes).decode(),
                "span_id": b64encode(number.to_bytes(8)).decode(),
                "parent_span_id": b64encode((1).to_bytes(8)).decode() if number > 1 else None,
                "name": part.name,
                "start_time_unix_nano": number,
                "end_time_unix_nano": number if number > 1 else len(parts) + 2 + round(seconds * 1e9),
                "status": {"code": "STATUS_CODE_OK", "message": ""},
                "attributes": {f"mlflow.{key}": to_json(value) for key, value in attributes.items()},
            }
        )

    info = TraceInfo(
        trace_id=f"tr-{trace_id.hex}",
        trace_location=TraceLocation.from_experiment_id("0"),
        request_time=turn,
        state=TraceState.OK,
        execution_duration=round(seconds * 1000),
        trace_metadata={"mlflow.trace.session": session, "mlflow.trace_schema.version": "3"},
    )
    return Trace(info, TraceData([span(number, part) for number, part in enumerate([root, *parts], 1)]))
