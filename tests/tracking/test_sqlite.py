import json
import sqlite3
from contextlib import closing

import dspy
import mlflow
import pytest

from kit import tracking
from kit.testing import scripted_lm
from kit.tracking import private
from kit.tracking.documents import Masker, document
from kit.tracking.writer import Writer
from tests.tracking.shapes import line

TABLES = {
    "trace_info": "request_id",
    "trace_tags": "request_id",
    "trace_request_metadata": "request_id",
    "spans": "trace_id",
    "assessments": "trace_id",
}


def rows(folder, trace_id):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        database.row_factory = sqlite3.Row
        return {
            table: sorted(map(comparable, database.execute(f"SELECT * FROM {table} WHERE {key} = ?", [trace_id])))
            for table, key in TABLES.items()
        }


def comparable(row):
    # The generation counts a trace's writes, of which MLflow makes two.
    columns = {name: value for name, value in dict(row).items() if name != "db_payload_generation"}
    return json.dumps(columns | {"content": json.loads(columns.get("content", "0"))}, sort_keys=True)


def test_bulk_rows_equal_those_that_mlflow_writes(traces, shared_folder, monkeypatch):
    snapshots, write = [], Writer._write
    monkeypatch.setattr(Writer, "_write", lambda self, batch: (snapshots.extend(batch), write(self, batch)))
    graph = line(
        ask=lambda state: dict(dspy.Predict("question -> answer")(question=state["question"])),
        crash=lambda state: 1 / 0,
    )
    with (
        dspy.context(lm=scripted_lm({"answer": "Ada"}, price=(1, 2))),
        mlflow.tracing.context(session_id="s"),
        tracking.row_trace("row", {"question": "Wer?"}, {"split": "test"}) as row,
    ):
        with pytest.raises(ZeroDivisionError):
            graph.invoke({"question": "Wer schrieb über Zahlen?"})
        row.finish({"answer": "Ada"}, {"score": 0.5}, feedback="Half right.")
    [trace] = traces()
    ours = rows(shared_folder, row.id)
    mlflow.MlflowClient().delete_traces(trace.info.experiment_id, trace_ids=[row.id])
    assert not any(rows(shared_folder, row.id).values())

    again = document(snapshots[0], Masker())
    private.send(mlflow.get_tracking_uri(), again.info, trace.info.experiment_id, again.contents)
    assert ours == rows(shared_folder, row.id)
    assert all(ours.values())


def test_traces_wait_for_a_store_that_cannot_be_written(traces, monkeypatch, caplog):
    def locked(*_):
        raise sqlite3.OperationalError("database is locked")

    with monkeypatch.context() as outage:
        outage.setattr("kit.tracking.sqlite.write", locked)
        for number in range(2):
            with tracking.row_trace("row", {"n": number}):
                pass
            tracking.flush()
    assert "2 traces wait in memory" in caplog.text
    assert [trace.data.spans[0].inputs for trace in traces()] == [{"n": 0}, {"n": 1}]
