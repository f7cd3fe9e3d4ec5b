"""Creating MLflow's SQLite store, and writing whole batches of traces into it.

MLflow's own store spends about fifty statements on a trace, and each gives up the GIL, which a writer among many
busy threads waits long to get back. Here a batch takes one statement a table. A test holds the rows equal to MLflow's.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from kit.tracking import private
from kit.tracking.documents import SESSION, TOTAL_COST, TOTAL_TOKENS, Document
from kit.tracking.spans import COST, MODEL, PROVIDER

_TOKEN_COLUMNS = (
    *("input_tokens", "output_tokens", "total_tokens", "cache_read_input_tokens"),
    *("cache_creation_input_tokens", "cache_creation_input_tokens_above_1hr"),
)
_COST_COLUMNS = ("input_cost", "output_cost", "total_cost")
_NAME_TAG = "mlflow.traceName"

Row = dict[str, Any]


def create(database: Path) -> None:
    """Make an empty store, unless one is there. Migrating in memory saves a disk sync for every migration."""
    import sqlalchemy

    with FileLock(database.with_suffix(".lock")):
        if database.exists():
            return
        draft = database.with_suffix(".new")
        draft.unlink(missing_ok=True)
        with closing(sqlite3.connect(":memory:")) as memory, closing(sqlite3.connect(draft)) as file:
            engine = sqlalchemy.create_engine("sqlite://", creator=lambda: memory, poolclass=sqlalchemy.StaticPool)
            private.create_tables(engine)
            memory.backup(file)
            file.execute("PRAGMA journal_mode = WAL")
        draft.replace(database)


def check_writable(database: Path) -> None:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        connection.execute("DELETE FROM trace_tags WHERE 0")


def write(database: Path, experiment_id: str, artifact_root: str, documents: Sequence[Document]) -> None:
    """Store the traces in one transaction. A trace that is there already is replaced."""
    tables: dict[str, list[Row]] = {}
    for document in documents:
        for table, row in _rows(document, int(experiment_id), artifact_root):
            tables.setdefault(table, []).append(row)
    # Foreign keys stay off, SQLite's default: with them, replacing a trace would delete feedback added since.
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", uri=True, timeout=60)) as connection, connection:
        for table, rows in tables.items():
            _insert(connection, table, rows)


def _insert(connection: sqlite3.Connection, table: str, rows: list[Row]) -> None:
    columns = ", ".join(f'"{column}"' for column in rows[0])
    marks = f"({', '.join('?' * len(rows[0]))})"
    step = min(connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), 32766) // len(rows[0])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        statement = f"INSERT OR REPLACE INTO {table} ({columns}) VALUES {', '.join([marks] * len(chunk))}"
        connection.execute(statement, [value for row in chunk for value in row.values()])


def _rows(document: Document, experiment_id: int, artifact_root: str) -> Iterator[tuple[str, Row]]:
    info = document.info
    trace_id, tags, metadata = info.trace_id, dict(info.tags), dict(info.trace_metadata)
    tokens, cost = (json.loads(metadata.pop(key, "{}")) for key in (TOTAL_TOKENS, TOTAL_COST))
    summary = {
        "request_id": trace_id,
        "experiment_id": experiment_id,
        "timestamp_ms": info.request_time,
        "execution_time_ms": info.execution_duration,
        "status": info.state.value,
        "client_request_id": info.client_request_id,
        "request_preview": info.request_preview,
        "response_preview": info.response_preview,
        "trace_name": tags.pop(_NAME_TAG, None),
        "session_id": metadata.pop(SESSION, None),
    }
    yield "trace_info", summary | _pick(tokens, _TOKEN_COLUMNS) | _pick(cost, _COST_COLUMNS)
    tags["mlflow.artifactLocation"] = f"{artifact_root}/traces/{trace_id}/artifacts"
    tags["mlflow.trace.spansLocation"] = "TRACKING_STORE"
    metadata["mlflow.trace.infoFinalized"] = "true"
    for table, labels in (("trace_tags", tags), ("trace_request_metadata", metadata)):
        for key, value in labels.items():
            yield table, {"request_id": trace_id, "key": key, "value": value}
    owner = {"trace_id": trace_id, "experiment_id": experiment_id}
    for row in _span_rows(document):
        yield "spans", owner | row
    for assessment in info.assessments:
        yield "assessments", private.assessment_row(assessment) | owner | {"trace_timestamp_ms": info.request_time}


def _span_rows(document: Document) -> Iterator[Row]:
    for span, content, text in zip(document.source.spans, document.contents, document.texts, strict=True):
        attributes = content["attributes"]
        cost, model, provider = (
            json.loads(attributes[k]) if k in attributes else None for k in (COST, MODEL, PROVIDER)
        )
        yield {
            "span_id": f"{span.id:016x}",
            "parent_span_id": f"{span.parent_id:016x}" if span.parent_id else None,
            "name": content["name"],
            "type": span.kind,
            "status": content["status"]["code"].removeprefix("STATUS_CODE_"),
            "start_time_unix_nano": span.start,
            "end_time_unix_nano": content["end_time_unix_nano"],
            "content": text,
            "model_name": model if isinstance(model, str) else None,
            "model_provider": provider if isinstance(provider, str) else None,
        } | _pick(cost if isinstance(cost, dict) else {}, _COST_COLUMNS)


def _pick(amounts: dict[str, Any], columns: Sequence[str]) -> Row:
    return {column: amounts.get(column) for column in columns}
