"""Showing where a wrong row went wrong. That is known only after grading, when the step's span has ended."""

import json
from typing import Any

FAILED_STEP = "kit.failed_step"


def mark_failed_step(spans: list[dict[str, Any]]) -> str | None:
    """Give an error's status to the step that the root span names, and return its node."""
    if not (step := json.loads(spans[0]["attributes"].pop(FAILED_STEP, "null"))):
        return None
    named = [span for span in spans[1:] if _is_run_of(span, step["node"])]
    ids = {span["span_id"] for span in named}
    runs = [span for span in named if span["parent_span_id"] not in ids and "kit.paused" not in span["attributes"]]
    # From the last, since a row or a node that was tried again has earlier spans that did not count.
    runs.sort(key=lambda span: span["start_time_unix_nano"], reverse=True)
    for span in runs[step["later_runs"] :][:1]:
        raised = {"exception.type": "WrongStep", "exception.message": step["message"]}
        event = {"name": "exception", "time_unix_nano": span["end_time_unix_nano"], "attributes": raised}
        span |= {"status": {"code": "STATUS_CODE_ERROR", "message": step["message"]}}
        span["events"] = [*span["events"], event]
        span["attributes"]["mlflow.spanLogLevel"] = "40"
    return step["node"]


def _is_run_of(span: dict[str, Any], node: str) -> bool:
    from kit.private.langgraph.node_path import namespace_in, node_name

    if span["name"] != node.rpartition("/")[2]:
        return False
    metadata = json.loads(span["attributes"].get("metadata", "null"))
    return isinstance(metadata, dict) and node_name(namespace_in(metadata)) == node
