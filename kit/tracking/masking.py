"""A finished trace as plain data, with its secrets masked and its pauses and totals put right."""

import json
import math
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mlflow.entities import Assessment, LiveSpan, Trace, TraceInfo, TraceState

from kit.redaction import MASK, Redactor, is_secret_field
from kit.tracking import private
from kit.tracking.failed_step import mark_failed_step
from kit.tracking.text import storable, to_json

INPUTS, OUTPUTS = "mlflow.spanInputs", "mlflow.spanOutputs"
TOKENS, COST, MODEL = "mlflow.chat.tokenUsage", "mlflow.llm.cost", "mlflow.llm.model"
USAGE, REPLAYED, ROW, PREVIEWED = "kit.usage", "kit.replayed", "kit.row", "kit.previewed"

# Every node is handed the whole state, so a long run would store its history once a step.
MOST_STATE_CHARACTERS = 4_000_000
STATE_LEFT_OUT = "[left out: this trace holds enough copies of the state; see the earlier steps' outputs]"
# LangGraph pauses and jumps by raising, and Python stops a stream or a task that way.
_PAUSES = {"GraphInterrupt", "NodeInterrupt"}
_NO_FAILURES = {*_PAUSES, "GraphBubbleUp", "GraphDrained", "ParentCommand", "GeneratorExit", "CancelledError"}

Data = dict[str, Any]


class Masker:
    """Spans repeat each other's values, so each distinct one is searched once."""

    def __init__(self) -> None:
        self._redactor = Redactor()
        self._documents: dict[str, str] = {}

    def text(self, text: str) -> str:
        return storable(self._redactor.text(text))

    def value(self, value: Any) -> Any:
        return json.loads(self.attribute("", to_json(value)))

    def labels(self, labels: Mapping[str, Any]) -> dict[str, str]:
        return {key: MASK if is_secret_field(key, value) else self.text(str(value)) for key, value in labels.items()}

    def attribute(self, key: str, value: Any) -> str:
        document = value if isinstance(value, str) else to_json(value)
        if document[:1] == '"' and is_secret_field(key, document):
            return f'"{MASK}"'
        if document not in self._documents:
            try:
                self._documents[document] = storable(self._redactor.json(document))
            except ValueError, RecursionError:  # An attribute set through OpenTelemetry need not be JSON.
                return self.text(document)
        return self._documents[document]


def finished_span(span: Data, masker: Masker) -> Data:
    """`span` is from `Span.to_dict()`, whose attributes are JSON texts."""
    attributes = {key: masker.attribute(key, value) for key, value in span["attributes"].items()}
    status = {"code": span["status"]["code"], "message": masker.text(span["status"]["message"] or "")}
    # A key that is streamed token by token would be in no one event, and the reply is in the outputs.
    events = [event for event in span["events"] if event["name"] != "new_token"]
    if raised := {(event["attributes"] or {}).get("exception.type") for event in events} & _NO_FAILURES:
        status, events = {"code": "STATUS_CODE_OK", "message": ""}, [e for e in events if e["name"] != "exception"]
        attributes |= {"mlflow.spanLogLevel": "10", "kit.paused" if raised & _PAUSES else "kit.stopped": "true"}
    _set_totals(span["name"], attributes)
    rest = {"events": events, "links": span.get("links", [])}
    masked = masker.value(rest) if any(rest.values()) else rest
    return span | masked | {"name": masker.text(span["name"]), "attributes": attributes, "status": status}


def finish_in_place(span: LiveSpan) -> None:
    """For a span that is about to end, and that one of MLflow's own exporters will send."""
    raw, masker = span.to_dict(), Masker()
    finished = finished_span(raw, masker)
    for key in raw["attributes"].keys() | finished["attributes"].keys():
        if (document := finished["attributes"].get(key)) != raw["attributes"].get(key):
            with suppress(ValueError):
                document = json.loads(document or "null")
            span.set_attribute(key, document)
    if finished["status"]["code"] != raw["status"]["code"]:
        span.set_status("OK")
    with private.open_traces().get_trace(span.trace_id) as held:
        if held and (raw["events"] or raw["status"]["message"] or raw["name"] != finished["name"]):
            held.span_dict[span.span_id] = private.Ended.from_dict(finished | {"end_time_unix_nano": time.time_ns()})
        if held and span.parent_id is None:
            held.info.tags.update(masker.labels(held.info.tags))
            held.info.trace_metadata.update(masker.labels(held.info.trace_metadata))


def _set_totals(name: str, attributes: dict[str, str]) -> None:
    """Count what the kit's meter counted. MLflow also counts replays, and lets a module hide the calls in it."""
    usage = attributes.pop(USAGE, None)
    if usage or REPLAYED in attributes or name.endswith(".forward"):
        attributes.pop(TOKENS, None)
        attributes.pop(COST, None)
    for key, suffix in ((TOKENS, "_tokens"), (COST, "_cost")):
        if figures := {name: amount for name, amount in json.loads(usage or "{}").items() if name.endswith(suffix)}:
            attributes[key] = json.dumps(figures)
    if (
        usage and TOKENS in attributes and COST not in attributes and MODEL in attributes
    ):  # The store would guess a price from the name.
        attributes.setdefault("model", attributes.pop(MODEL))


def finished_trace(trace: Trace, outputs: Mapping[str, Any], masker: Masker) -> Data:
    """`outputs` are those of spans that ended by raising, by span id. A part of another process's trace has no info."""
    spans, state_size = [], 0
    for each in trace.data.spans:
        span = each.to_dict()
        if each.span_id in outputs:
            span["attributes"][OUTPUTS] = to_json(outputs[each.span_id])
        if span["attributes"].get("mlflow.spanType") == '"CHAIN"' and INPUTS in span["attributes"]:
            if state_size > MOST_STATE_CHARACTERS:
                span["attributes"][INPUTS] = json.dumps(STATE_LEFT_OUT)
            state_size += len(span["attributes"][INPUTS])
        spans.append(finished_span(span, masker))
    _leave_ended_parents(spans)
    return {
        "info": _info(trace, spans, masker).to_dict() if trace.info.trace_location else None,
        "spans": spans,
        "attachments": {name: b64encode(content).decode() for name, content in private.attachments(trace).items()},
    }


def _leave_ended_parents(spans: list[Data]) -> None:
    """Under `ainvoke`, MLflow 3.17 puts a node inside the step before it."""
    by_id = {span["span_id"]: span for span in spans}
    for span in spans:
        while (parent := by_id.get(span["parent_span_id"])) and parent["parent_span_id"]:
            if (parent["end_time_unix_nano"] or math.inf) >= span["start_time_unix_nano"]:
                break
            span["parent_span_id"] = parent["parent_span_id"]


def _info(trace: Trace, spans: list[Data], masker: Masker) -> TraceInfo:
    info, root, raw = trace.info, spans[0], trace.data.spans[0].to_dict()
    metadata, tags = masker.labels(info.trace_metadata), masker.labels(info.tags)
    previews: Data = {}
    for key, short, field in ((INPUTS, "mlflow.traceInputs", "request"), (OUTPUTS, "mlflow.traceOutputs", "response")):
        preview = getattr(info, f"{field}_preview")
        if (whole := root["attributes"].get(key)) != raw["attributes"].get(key):  # A preview may cut a key in two.
            preview, metadata[short] = preview if PREVIEWED in root["attributes"] else whole[:1000], whole[:250]
        previews[f"{field}_preview"] = preview and masker.text(preview)
    for attribute, key in ((TOKENS, "mlflow.trace.tokenUsage"), (COST, "mlflow.trace.cost")):
        metadata.pop(key, None)
        if total := _total(spans, attribute):
            metadata[key] = json.dumps(total)
    size = sum(len(text) for span in spans for text in span["attributes"].values())
    metadata["mlflow.trace.sizeStats"] = json.dumps({"total_size_bytes": size, "num_spans": len(spans)})
    if ROW in root["attributes"]:  # A row's thread is thrown away, and would only crowd the list of sessions.
        metadata.pop("mlflow.trace.session", None)
    if any("kit.paused" in span["attributes"] for span in spans):
        tags["kit.paused"] = "true"
    if node := mark_failed_step(spans):
        tags["failed_at"] = node
    return replace(
        info,
        state=TraceState.OK if root["status"]["code"] != raw["status"]["code"] else info.state,
        client_request_id=info.client_request_id and masker.text(info.client_request_id),
        trace_metadata=metadata,
        tags=tags,
        assessments=[
            _masked_assessment(each, f"{info.trace_id}-{n}", masker) for n, each in enumerate(info.assessments)
        ],
        **previews,
    )


def _total(spans: list[Data], attribute: str) -> dict[str, float]:
    """The sum over the outermost spans that have the attribute: one model that wraps another is one call."""
    by_id = {span["span_id"]: span for span in spans}

    def above(span: Data) -> Iterator[Data]:
        while span := by_id.get(span["parent_span_id"], {}):
            yield span

    total: dict[str, float] = {}
    for span in spans:
        if attribute in span["attributes"] and not any(attribute in outer["attributes"] for outer in above(span)):
            amounts = json.loads(span["attributes"][attribute])
            for key, amount in amounts.items() if isinstance(amounts, dict) else ():
                if isinstance(amount, int | float):
                    total[key] = total.get(key, 0) + amount
    return total


def _masked_assessment(assessment: Assessment, identity: str, masker: Masker) -> Assessment:
    masked = Assessment.from_dictionary(masker.value(assessment.to_dictionary()))
    masked.assessment_id = masked.assessment_id or f"a-{identity}"  # Storing the trace again then replaces it.
    return masked
