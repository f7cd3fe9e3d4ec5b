import os
import socket
import subprocess
import sys
import urllib.request

import mlflow
import pytest

from kit import tracking
from kit.tracking.location import sqlite_uri
from tests.tracking.shapes import line, shape


@pytest.fixture
def server(tmp_path, monkeypatch):
    """MLflow's own tracking server on loopback, named by MLFLOW_TRACKING_URI."""
    store = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{tmp_path}/server.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(tmp_path / "served"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "uvicorn", "--fd", str(listener.fileno()), "mlflow.server.fastapi_app:app"]
        process = subprocess.Popen(command, env=os.environ | store, pass_fds=[listener.fileno()])
    try:
        urllib.request.urlopen(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=200).close()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        yield process
    finally:
        process.kill()
        process.wait()


def scored_row():
    with tracking.row_trace("row", {"question": "Who?"}) as row:
        line(a=lambda state: {}).invoke({})
        row.finish({"answer": "Ada"}, {"score": 1})
    return row.id


def test_a_server_gets_everything_and_its_death_loses_nothing(server, tmp_path, caplog, capsys):
    tracking.track()
    with tracking.run("served") as run:
        trace_id = scored_row()
        run.text("note.txt", "on the server")
        run.prompt("ask", "Ask.")
    [trace] = mlflow.search_traces(run_id=run.id, return_type="list")
    assert (trace.info.trace_id, shape(trace), trace.info.assessments[0].value) == (trace_id, "row(LangGraph(a))", 1)
    assert tracking.read_artifact("served", "note.txt") == "on the server"
    assert not (tmp_path / "mlruns").exists()

    with tracking.run("parent", {"rows": 1}) as parent, tracking.run("child") as child:
        child.text("early.txt", "before the outage")
        server.kill()
        server.wait()
        trace_id = scored_row()
        tracking.flush()
        child.metrics({"score": 1})
    local = mlflow.MlflowClient(sqlite_uri(tmp_path / "mlruns"))
    kept = local.get_run(child.id)
    assert (kept.data.metrics, kept.info.status) == ({"score": 1}, "FINISHED")
    assert local.get_run(kept.data.tags["mlflow.parentRunId"]).data.params == {"rows": "1"}
    assert kept.data.tags["mlflow.parentRunId"] == parent.id
    assert [
        each.info.trace_id for each in local.search_traces(locations=[kept.info.experiment_id], run_id=child.id)
    ] == [trace_id]
    assert tracking.read_artifact("child", "early.txt") == "before the outage"
    assert caplog.text.count("are kept in") == 1
    assert capsys.readouterr().out == ""


def test_a_server_that_is_down_from_the_start_leaves_the_run_in_the_folder(shared_folder, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        tracking.track(shared_folder)
        with tracking.run("eval") as run:
            trace_id = scored_row()
    assert list(mlflow.search_traces(run_id=run.id).trace_id) == [trace_id]
    assert f"are kept in {shared_folder}" in caplog.text
    assert "hunter2" not in caplog.text
