"""A recorded trace in the form that MLflow stores, with its secrets masked. Nothing reaches a store any other way."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlflow.entities import Assessment, TraceInfo, TraceState

from kit.redaction import MASK, Redactor, is_secret_field
from kit.tracking import private
from kit.tracking.spans import COST, INPUTS, OUTPUTS, TOKENS, Span, Trace, indexed_id, storable, to_json

SESSION = "mlflow.trace.session"
TOTAL_TOKENS = "mlflow.trace.tokenUsage"
TOTAL_COST = "mlflow.trace.cost"
_PROMINENT_KINDS = {"LLM", "CHAT_MODEL", "TOOL", "RETRIEVER", "AGENT", "EMBEDDING"}


@dataclass
class Snapshot:
    trace: Trace
    spans: list[Span]
    prompts: Sequence[Any] = ()

    def size(self) -> int:
        return sum(len(span.attributes.get(INPUTS, "")) + len(span.attributes.get(OUTPUTS, "")) for span in self.spans)


@dataclass
class Document:
    source: Snapshot
    info: TraceInfo
    contents: list[dict[str, Any]]
    texts: list[str]


class Masker:
    """Masks one batch of traces. Spans repeat each other's values, so each distinct text is searched once."""

    def __init__(self) -> None:
        self._redactor = Redactor()
        self._texts: dict[str, str] = {}
        self._documents: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._texts:
            self._texts[text] = storable(self._redactor.text(text))
        return self._texts[text]

    def json(self, document: str) -> str:
        if document not in self._documents:
            try:
                self._documents[document] = storable(self._redactor.json(document))
            except (ValueError, RecursionError):  # An attribute set through OpenTelemetry need not be JSON.
                return self.text(document)
        return self._documents[document]

    def value(self, value: Any) -> Any:
        return json.loads(self.json(to_json(value)))

    def labels(self, labels: Mapping[str, Any]) -> dict[str, str]:
        return {key: MASK if is_secret_field(key, value) else self.text(str(value)) for key, value in labels.items()}

    def attribute(self, key: str, value: Any) -> str:
        if not isinstance(value, str):
            value = to_json(value)
        return f'"{MASK}"' if value[:1] == '"' and is_secret_field(key, value) else self.json(value)


def document(snapshot: Snapshot, masker: Masker) -> Document:
    contents = [_content(span, snapshot.spans[0], masker) for span in snapshot.spans]
    texts = [to_json(content) for content in contents]
    return Document(snapshot, _info(snapshot, contents[0], [len(text) for text in texts], masker), contents, texts)


def _content(span: Span, root: Span, masker: Masker) -> dict[str, Any]:
    failed, ended = span.error is not None, span.end is not None
    attributes = {
        "mlflow.traceRequestId": f'"{span.trace.info.trace_id}"',
        "mlflow.spanType": to_json(span.kind),
        "mlflow.spanLogLevel": "40" if failed else "20" if span.kind in _PROMINENT_KINDS else "10",
    }
    for key, value in span.attributes.copy().items():
        attributes[key] = masker.attribute(key, value)
    return {
        "trace_id": _base64(span.trace.number, 16),
        "span_id": _base64(span.id, 8),
        "parent_span_id": _base64(span.parent_id, 8) if span.parent_id else None,
        "name": masker.text(span.name),
        "kind": "SPAN_KIND_INTERNAL",
        "start_time_unix_nano": span.start,
        "end_time_unix_nano": span.end or root.end,
        "events": masker.value(span.events) if span.events else [],
        "status": {
            "code": "STATUS_CODE_ERROR" if failed else "STATUS_CODE_OK" if ended else "STATUS_CODE_UNSET",
            "message": masker.text(span.error or ""),
        },
        "attributes": attributes,
        "links": masker.value([link.to_dict() for link in span.live.links]) if span.live else [],
    }


def _base64(number: int, size: int) -> str:
    return b64encode(number.to_bytes(size)).decode()


def _info(snapshot: Snapshot, root_content: dict[str, Any], sizes: list[int], masker: Masker) -> TraceInfo:
    info, root = snapshot.trace.info, snapshot.spans[0]
    inputs, outputs = (root_content["attributes"].get(key) for key in (INPUTS, OUTPUTS))
    metadata = masker.labels(info.trace_metadata) | _size_statistics(sizes)
    metadata |= {"mlflow.traceInputs": _cut(inputs or "", 250), "mlflow.traceOutputs": _cut(outputs or "", 250)}
    for attribute, total_key in ((TOKENS, TOTAL_TOKENS), (COST, TOTAL_COST)):
        if total := _total(snapshot.spans, attribute):
            metadata[total_key] = to_json(total)
    if SESSION in metadata:
        metadata[SESSION] = metadata[SESSION][:250]
    state = TraceState.OK if root.error is None else TraceState.ERROR
    return TraceInfo(
        trace_id=info.trace_id,
        trace_location=info.trace_location,
        request_time=root.start // 10**6,
        execution_duration=((root.end or root.start) - root.start) // 10**6,
        state=state if info.state == TraceState.IN_PROGRESS else info.state,
        request_preview=_preview(info.request_preview, inputs, "user", masker),
        response_preview=_preview(info.response_preview, outputs, "assistant", masker),
        client_request_id=info.client_request_id and masker.text(info.client_request_id),
        trace_metadata=metadata,
        tags={key[:250]: _cut(value, 4096) for key, value in masker.labels(info.tags).items()},
        assessments=[_masked_assessment(assessment, masker) for assessment in info.assessments],
    )


def _preview(chosen: str | None, content: str | None, role: str, masker: Masker) -> str | None:
    return masker.text(chosen) if chosen else private.preview(content, role)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _size_statistics(sizes: list[int]) -> dict[str, str]:
    ordered, count = sorted(sizes), len(sizes)
    statistics = {"total_size_bytes": sum(sizes), "num_spans": count, "max": ordered[-1]}
    statistics |= {f"p{share}": ordered[count * share // 100] for share in (25, 50, 75)}
    return {"mlflow.trace.sizeStats": to_json(statistics), "mlflow.trace.sizeBytes": str(sum(sizes))}


def _total(spans: list[Span], attribute: str) -> dict[str, float]:
    """The sum over the outermost spans that have the attribute: one model that wraps another is one call."""
    total: dict[str, float] = {}
    for span in spans:
        if attribute in span.attributes and sum(attribute in outer.attributes for outer in span.lineage()) == 1:
            amounts = json.loads(span.attributes[attribute])
            for key, amount in amounts.items() if isinstance(amounts, dict) else ():
                if isinstance(amount, int | float):
                    total[key] = total.get(key, 0) + amount
    return total


def _masked_assessment(assessment: Assessment, masker: Masker) -> Assessment:
    # The id is fixed on the original, so that writing the trace again replaces the assessment.
    assessment.assessment_id = assessment.assessment_id or f"a-{indexed_id():032x}"
    assessment.rationale = assessment.rationale and masker.text(assessment.rationale)
    assessment.metadata = assessment.metadata and masker.labels(assessment.metadata)
    for part in (assessment.feedback, assessment.expectation):
        if part and not isinstance(part.value, float):
            part.value = masker.value(part.value)
    if assessment.feedback and (error := assessment.feedback.error):
        message, stack = (text and masker.text(text) for text in (error.error_message, error.stack_trace))
        assessment.feedback.error = replace(error, error_message=message, stack_trace=stack)
    return assessment
