"""The recorded form of a report, in a file or in an MLflow run."""

import json
from pathlib import Path
from typing import Any, Literal

import dspy
from pydantic import BaseModel, Field

from kit import tracking
from kit.errors import KitError
from kit.evaluation.rows import Row
from kit.files import parse_versioned, read_versioned
from kit.models.usage import Usage
from kit.redaction import Redactor
from kit.values import plain

VERSION = 2
ARTIFACT = "report.json"


class RecordedRow(BaseModel):
    index: int
    trial: int
    key: str
    score: float = Field(ge=0, le=1)
    parts: dict[str, float]
    weakest: float = 1.0  # Version 1 did not record it.
    shortcuts: list[str] = []
    feedback: str | None
    status: Literal["ok", "error"]
    error: str | None
    failed_at: str | None
    seconds: float
    trace_id: str | None
    inputs: dict[str, Any]
    labels: dict[str, Any]
    outputs: dict[str, Any]
    usage: dict[str, Any]
    trials: list[RecordedRow]

    def row(self) -> Row:
        return Row(
            **{name: getattr(self, name) for name in _COPIED},
            example=dspy.Example(self.inputs | self.labels).with_inputs(*self.inputs),
            prediction=dspy.Prediction(self.outputs) if self.status == "ok" else None,
            usage=Usage.from_dict(self.usage),
            trials=[trial.row() for trial in self.trials],
        )


_COPIED = [name for name in RecordedRow.model_fields if name not in ("inputs", "labels", "outputs", "usage", "trials")]


class RecordedReport(BaseModel):
    planned: int
    stopped: str | None
    notes: list[str]
    run_id: str | None
    judges: list[str] = []  # Version 1 did not record them.
    group_by: list[str] | None = None
    usage: dict[str, Any]
    rows: list[RecordedRow]


def record(report: Any) -> str:
    """JSON with a row on each line, so that it is built one row at a time and reads well in a diff."""
    head = {"format": "kit-report", "version": VERSION, "usage": report.usage.to_dict()}
    head |= {name: getattr(report, name) for name in ("planned", "notes", "run_id", "judges", "group_by")}
    head["stopped"] = report.stopped and str(report.stopped)
    redactor = Redactor()
    rows = ",\n".join(redactor.json(json.dumps(plain(_recorded(row)), ensure_ascii=False)) for row in report.rows)
    return f'{json.dumps(redactor.value(head))[:-1]}, "rows": [\n{rows}\n]}}\n'


def read_record(source: str | Path) -> dict[str, Any]:
    """A report's fields from a saved file, or from an MLflow run's name, id or the start of its id."""
    if Path(source).is_file() or Path(source).suffix == ".json":
        recorded = read_versioned(source, RecordedReport, "kit-report", VERSION)
    else:
        content = tracking.read_artifact(str(source), ARTIFACT).encode()
        recorded = parse_versioned(content, f"Run {source}", RecordedReport, "kit-report", VERSION)
    try:
        rows, usage = [row.row() for row in recorded.rows], Usage.from_dict(recorded.usage)
    except (KeyError, TypeError, ValueError) as error:
        raise KitError(f"{source} has a damaged record of usage ({error!r}). Restore it, or make it again.") from error
    return dict(recorded, rows=rows, usage=usage, stopped=KitError(recorded.stopped) if recorded.stopped else None)


def _recorded(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _COPIED} | {
        "inputs": row.example.inputs(),
        "labels": row.example.labels(),
        "outputs": row.outputs,
        "usage": row.usage.to_dict(),
        "trials": [_recorded(trial) for trial in row.trials],
    }
