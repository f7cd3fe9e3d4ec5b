"""Everything that the kit writes to a store. Each write is plain data, so it can wait in a file for a server."""

import json
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Assessment, Metric, Param, RunTag, Span, TraceInfo, TraceLocation
from mlflow.entities.model_registry import PromptVersion

from kit.tracking import private
from kit.tracking.location import DATABASE_SCHEMES
from kit.tracking.prompts import registry_name

SPANS_A_REQUEST = 512
VERSIONS_SEARCHED = 100


def write(uri: str, kind: str, arguments: dict[str, Any]) -> None:
    _WRITES[kind](MlflowClient(uri), **arguments)


def _values(client: MlflowClient, run_id: str, metrics: Any = (), params: Any = (), tags: Any = ()) -> None:
    client.log_batch(run_id, [Metric(*m) for m in metrics], [Param(*p) for p in params], [RunTag(*t) for t in tags])


def _artifact(client: MlflowClient, run_id: str, file: str, name: str) -> None:
    client.log_artifact(run_id, file, "/".join(PurePosixPath(name).parts[:-1]) or None)


def _prompt(
    client: MlflowClient, run_id: str, name: str, instructions: str, message: str | None = None, reuse: bool = False
) -> None:
    key = registry_name(name)
    if client.tracking_uri.startswith("databricks"):  # Its registry keeps a prompt in a schema of Unity Catalog.
        experiment = client.get_experiment(client.get_run(run_id).info.experiment_id)
        if not (schema := experiment.tags.get("mlflow.promptRegistryLocation")):
            client.log_text(run_id, instructions, f"prompts/{key}.txt")
            return
        key = f"{schema}.{key.replace('.', '_').replace('-', '_')}"
    version = client.load_prompt(f"prompts:/{key}@latest", allow_missing=True, cache_ttl_seconds=0)
    versions = [version] if version else []
    if version and reuse and version.template != instructions and not client.tracking_uri.startswith("databricks"):
        versions = list(client.search_prompt_versions(key, max_results=VERSIONS_SEARCHED))
    same = next((each for each in versions if each.template == instructions), None)
    version = same or client.register_prompt(key, instructions, message, tags={"kit.predictor": name})
    client.link_prompt_version_to_run(run_id, version)


def _assessments(client: MlflowClient, assessments: list[dict[str, Any]]) -> None:
    tracing = private.TracingClient(client.tracking_uri)
    for each in assessments:
        tracing.log_assessment(each["trace_id"], Assessment.from_dictionary(each))


def _traces(client: MlflowClient, traces: list[dict[str, Any]]) -> None:
    tracing = private.TracingClient(client.tracking_uri)
    spans = [[Span.from_dict(span) for span in trace["spans"]] for trace in traces]
    by_experiment: dict[str, list[Span]] = defaultdict(list)
    for trace, own in zip(traces, spans, strict=True):
        by_experiment[trace["experiment"]] += own
    # A database does half the work if it has the traces first. Others then say whether they have kept the spans.
    is_database = client.tracking_uri.startswith(DATABASE_SCHEMES)
    if not is_database and not client.tracking_uri.startswith("databricks"):
        with suppress(NotImplementedError, MlflowException):  # As on a file store. They then become an artifact.
            _log_spans(tracing, by_experiment)
    for trace, own in zip(traces, spans, strict=True):
        if not trace["info"]:
            continue
        info = TraceInfo.from_dict(trace["info"])
        info.trace_location = TraceLocation.from_experiment_id(trace["experiment"])
        stored = tracing.start_trace(info)
        has_spans = is_database or stored.tags.get("mlflow.trace.spansLocation") == "TRACKING_STORE"
        files = {name: b64decode(content) for name, content in trace["attachments"].items()}
        private.upload(tracing, stored, [] if has_spans else own, files)
        if prompts := json.loads(info.tags.get("mlflow.linkedPrompts", "[]")):
            versions = [PromptVersion(each["name"], int(each["version"]), "") for each in prompts]  # type: ignore[abstract]
            client.link_prompt_versions_to_trace(versions, info.trace_id)
    if is_database:
        _log_spans(tracing, by_experiment)


def _log_spans(tracing: private.TracingClient, by_experiment: dict[str, list[Span]]) -> None:
    for experiment, spans in by_experiment.items():
        for start in range(0, len(spans), SPANS_A_REQUEST):
            tracing.log_spans(experiment, spans[start : start + SPANS_A_REQUEST])


_WRITES: dict[str, Callable[..., object]] = {
    "values": _values,
    "artifact": _artifact,
    "prompt": _prompt,
    "assessments": _assessments,
    "end": MlflowClient.set_terminated,
    "traces": _traces,
}
