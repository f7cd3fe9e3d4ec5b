import json
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import pytest
from mlflow.protos.databricks_pb2 import TEMPORARILY_UNAVAILABLE

from kit import tracking
from kit.tracking import stores
from kit.tracking.location import sqlite_uri
from tests.tracking.shapes import line, shape


@contextmanager
def serving(folder, store, monkeypatch, port=0):
    """MLflow's own tracking server on loopback, named by MLFLOW_TRACKING_URI."""
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": store,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "served"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
        command = [sys.executable, "-m", "uvicorn", "--fd", str(listener.fileno()), "mlflow.server.fastapi_app:app"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=os.environ | settings, pass_fds=[listener.fileno()], **quiet)
    try:
        url = f"http://127.0.0.1:{port}"
        urllib.request.urlopen(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=200).close()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        yield port
    finally:
        process.kill()
        process.wait()


def scored_row():
    with tracking.row_trace("row", {"question": "Who?"}) as row:
        line(a=lambda state: {}).invoke({})
        row.finish({"answer": "Ada"}, {"score": 1})
    return row.id


def assert_has_the_row(run_id, trace_id):
    [trace] = mlflow.search_traces(run_id=run_id, return_type="list")
    assert (trace.info.trace_id, shape(trace), trace.info.assessments[0].value) == (trace_id, "row(LangGraph(a))", 1)


def assert_records_everything():
    with tracking.run("served") as run:
        trace_id = scored_row()
        run.text("note.txt", "on the server")
        run.prompt("ask", "Ask.")
    assert_has_the_row(run.id, trace_id)
    assert tracking.read_artifact("served", "note.txt") == "on the server"


def test_a_server_with_many_experiments_gets_everything_even_what_it_missed(tmp_path, monkeypatch, caplog, capsys):
    store = sqlite_uri(tmp_path)
    client = mlflow.MlflowClient(store)
    client.create_experiment("oldest", "mlflow-artifacts:/oldest")
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database, database:
        columns = "name, artifact_location, lifecycle_stage, creation_time"
        database.executemany(f"INSERT INTO experiments ({columns}) VALUES (?, 'x', 'active', 9e12)", zip(range(1100)))
    with (server := ExitStack()):
        port = server.enter_context(serving(tmp_path, store, monkeypatch))
        tracking.track(experiment="oldest")
        assert_records_everything()
        assert not (tmp_path / "mlruns").exists()

        with tracking.run("parent", {"rows": 1}) as parent, tracking.run("child") as child:
            ids = parent.id, child.id
            server.close()
            trace_id = scored_row()
            child.text("late.txt", "during the outage")
            child.metrics({"score": 1})
            with tracking.run("begun in the outage") as later:
                later.text("note.txt", "in the folder")
                later_trace = scored_row()
    assert (parent.id, child.id) == ids
    assert tracking.read_artifact(later.id, "note.txt") == "in the folder"
    assert tracking.read_trace(later_trace).info.trace_metadata["mlflow.sourceRun"] == later.id
    assert [path.read_text() for path in tmp_path.glob(f"mlruns/unsent/*/{child.id}/*")] == ["during the outage"]
    assert caplog.text.count("is sent when it is back") == 1
    tracking.untrack()

    with serving(tmp_path, store, monkeypatch, port):
        tracking.track(experiment="oldest")
        kept = mlflow.get_run(child.id)
        assert (kept.data.metrics, kept.info.status) == ({"score": 1}, "FINISHED")
        assert tracking.read_artifact("child", "late.txt") == "during the outage"
        assert_has_the_row(child.id, trace_id)
        tracking.untrack()
    assert not list(tmp_path.glob("mlruns/unsent/*/*.json"))
    assert capsys.readouterr().out == ""


def test_a_server_on_a_file_store_gets_everything(tmp_path, monkeypatch, caplog):
    with serving(tmp_path, str(tmp_path / "files"), monkeypatch):
        tracking.track()
        assert_records_everything()
        tracking.untrack()
    assert not (tmp_path / "mlruns").exists()


def test_what_a_failing_database_missed_is_stored_later(traces, monkeypatch, caplog):
    def full(*args, **kwargs):
        raise mlflow.MlflowException("database or disk is full", error_code=TEMPORARILY_UNAVAILABLE)

    monkeypatch.setattr(stores, "RETRY_AFTER_SECONDS", 0)
    with tracking.run("eval") as run, monkeypatch.context() as patch:
        patch.setattr("mlflow.tracing.client.TracingClient.log_spans", full)
        trace_id = scored_row()
        tracking.flush()
        patch.undo()
    assert "disk is full" in caplog.text
    assert_has_the_row(run.id, trace_id)


class Workspace(BaseHTTPRequestHandler):
    """A simulated Databricks workspace, which keeps what it is sent and has no prompt registry."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path = self.path.partition("?")[0]
        self.server.requests.append((path, body))
        url = f"http://127.0.0.1:{self.server.server_port}"
        run = {"run_id": "r1", "experiment_id": "7", "artifact_uri": "dbfs:/databricks/mlflow-tracking/7/r1/artifacts"}
        upload = {"signed_uri": f"{url}/upload", "type": "AWS_PRESIGNED_URL"}
        experiment = {"experiment_id": "7", "name": "/Shared/x", "lifecycle_stage": "active", "tags": self.server.tags}
        status, reply = 200, {}
        if "unity-catalog" in path:
            status, reply = 403, {"error_code": "PERMISSION_DENIED", "message": "No access to the schema."}
        elif "/experiments/" in path:
            reply = {"experiment": experiment}
        elif path.endswith(("runs/create", "runs/get")):
            reply = {"run": {"info": run}}
        elif path.endswith("/mlflow/traces"):
            reply = json.loads(body)
            info = reply["trace"]["trace_info"]
            location = f"dbfs:/databricks/mlflow-tracking/7/{info['trace_id']}/artifacts"
            info["tags"]["mlflow.artifactLocation"] = location
        elif "credentials" in path:
            reply = {"credential_info": upload, "credential_infos": [upload]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *args):
        pass


@pytest.mark.parametrize("schema", [None, "main.prompts"])
def test_on_databricks_a_prompt_leaves_the_run_where_it_is(tmp_path, monkeypatch, schema):
    with ThreadingHTTPServer(("127.0.0.1", 0), Workspace) as server:
        server.requests, server.tags = [], [{"key": "mlflow.promptRegistryLocation", "value": schema}] if schema else []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "dummy-token")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
        monkeypatch.setenv("MLFLOW_DISABLE_DATABRICKS_SDK_FOR_RUN_ARTIFACTS", "true")
        try:
            tracking.track()
            with tracking.run("compile") as run:
                run.prompt("ask", "Ask briefly.")
                run.metrics({"score": 1})
                trace_id = scored_row()
            tracking.untrack()
        finally:
            server.shutdown()

    def sent(ending):
        return b"".join(body for path, body in server.requests if path.endswith(ending)).decode()

    assert (run.id, list(tmp_path.rglob("mlflow.db"))) == ("r1", [])
    assert "score" in sent("log-batch") and "FINISHED" in sent("runs/update")
    assert trace_id in sent("/mlflow/traces") and "LangGraph" in sent("/upload")
    if schema:
        assert [path for path, _ in server.requests if "main.prompts.ask" in path]
    else:
        assert "Ask briefly." in sent("/upload")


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
