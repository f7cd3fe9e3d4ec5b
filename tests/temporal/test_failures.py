"""Real processes that are killed, missing or different."""

import json
import socket
import threading
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest
from langgraph.graph import END, START, StateGraph

import kit
import kit.tracking
from kit.cli.main import main
from kit.temporal import Fleet, connection
from kit.temporal.rows import roster
from tests.shapes import State

SHOUT = "task = kit.Task(graph=two_steps(), metric=exact, train=rows(8), test=rows(6, 200), lm=learner_lm())\n"
# Every call is logged, and those for later rows wait for as long as the file `hold` exists.
HELD = """
import os, time
def reply(prompt):
    with open("calls", "a") as calls:
        calls.write(prompt.inputs["question"] + "\\n")
    while int(prompt.inputs["question"][4:]) >= 4 and os.path.exists("hold"):
        time.sleep(0.02)
    return learner(prompt)
graph = chain(("only", kit.node(dspy.Predict("question -> answer"))))
task = kit.Task(graph=graph, metric=exact, test=rows(8), lm=scripted_lm(reply))
"""


def calls():
    return Counter(Path("calls").read_text().split()) if Path("calls").exists() else Counter()


def finished(server, queue):
    ends = [history.events[-1] for history in server.histories(queue) if history.workflow_id.startswith("kit-row-")]
    return sum(end.HasField("workflow_execution_completed_event_attributes") for end in ends)


def test_a_killed_worker_loses_no_row_and_scores_none_twice(server, write_task, spawn, until, monkeypatch):
    script, task = write_task(HELD)
    monkeypatch.setattr(connection, "LEASE_SECONDS", 5)
    Path("hold").touch()
    worker = spawn("-m", "kit", "worker", script, "--temporal", server.address, "--slots", "8")
    until(lambda: "8 slots" in worker.log.read_text())

    def replace_the_worker():
        until(lambda: len(calls()) == 8 and finished(server, fleet.queue) == 4)
        worker.kill()
        worker.wait()
        Path("hold").unlink()
        server.serve_rows(script, task)

    with Fleet(server.address, script, task) as fleet:
        threading.Thread(target=replace_the_worker, daemon=True).start()
        report = kit.evaluate(task.graph, task.metric, task.test, budget=(budget := kit.Budget(calls=20)))
    assert [(row.index, row.score) for row in report.rows] == [(n, n % 3 == 0) for n in range(8)]
    assert calls() == {f"word{n}": 1 if n < 4 else 2 for n in range(8)}
    assert budget.remaining()["calls"] == 20 - 12


def test_rerunning_a_killed_caller_pays_for_no_finished_row(server, write_task, spawn, until, capsys):
    script, task = write_task(HELD)
    Path("hold").touch()
    server.serve_rows(script, task, slots=8)
    command = ["eval", script, "--temporal", server.address, "--json"]
    caller, queue = spawn("-m", "kit", *command), Fleet(server.address, script, task).queue
    until(lambda: len(calls()) == 8 and finished(server, queue) == 4)
    caller.kill()
    caller.wait()
    Path("hold").unlink()
    until(lambda: finished(server, queue) == 8)  # A row that is still running would count as the rerun's own.
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["usage"]["calls"], report["usage"]["replayed"]["calls"]) == (8, 0, 8)
    assert set(calls().values()) == {1}


@pytest.mark.slow
def test_workers_in_other_folders_log_to_a_shared_mlflow_server(
    server, write_task, spawn, until, monkeypatch, tmp_path
):
    import mlflow

    script, task = write_task(SHOUT)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    kit.track("served")
    kit.tracking.untrack()
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    store = f"sqlite:///{tmp_path}/served/mlflow.db"
    shared = spawn("-m", "mlflow", "server", "--backend-store-uri", store, "--port", str(port), "--workers", "1")
    until(lambda: "startup complete" in shared.log.read_text())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        spawn("-m", "kit", "worker", str(tmp_path / script), "--temporal", server.address)
    kit.track()
    with Fleet(server.address, script, task):
        report = kit.evaluate(task.graph, task.metric, task.test)
    traces = mlflow.search_traces(run_id=report.run_id, return_type="list")
    assert mlflow.get_tracking_uri().startswith("http")
    assert sorted(trace.info.trace_id for trace in traces) == sorted(row.trace_id for row in report.rows)
    assert all("second" in [span.name for span in trace.data.spans] for trace in traces)


def test_kit_compile_runs_on_workers(server, write_task, capsys):
    script, task = write_task(SHOUT)
    server.serve_rows(script, task)
    assert main(["compile", script, "--temporal", server.address, "--optimizer", "bootstrap", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changed"]
    assert finished(server, Fleet(server.address, script, task).queue) > 12


def test_a_worker_that_differs_is_refused_by_name(server, write_task, monkeypatch, caplog, until):
    monkeypatch.setattr(roster, "GLANCE_SECONDS", 1)
    Path("helper_of_task.py").write_text("LIMIT = 1\n")
    script, task = write_task(f"{SHOUT}def later():\n    import helper_of_task\n")
    server.serve_rows(script, task)
    Path("helper_of_task.py").write_text("LIMIT = 2\n")
    task.test[0].answer = "other"
    refusal = (
        r"worker \d+@\S+ is refused: it differs in the code in helper_of_task.py, the option --metric, the test rows"
    )
    with pytest.raises(kit.KitError, match=refusal), Fleet(server.address, script, task, options={"--metric": "f1"}):
        pass
    server.serve_rows(script, task)
    with Fleet(server.address, script, task):
        assert kit.evaluate(task.graph, task.metric, task.test[:1]).complete
        until(lambda: "is refused" in caplog.text)


def test_no_worker_is_said_at_the_start_and_in_the_middle(server, write_task, monkeypatch):
    script, task = write_task(SHOUT)
    with (
        monkeypatch.context() as patch,
        pytest.raises(kit.KitError, match=f"No worker.*kit worker {script} --temporal"),
    ):
        patch.setattr(connection, "WORKER_WAIT_SECONDS", 1)
        Fleet(server.address, script, task).__enter__()
    stop = server.serve_rows(script, task)
    monkeypatch.setattr(connection, "WORKER_WAIT_SECONDS", 4)
    with Fleet(server.address, script, task):
        stop()
        report = kit.evaluate(task.graph, task.metric, task.test)
    assert not report.complete and "No worker has answered" in str(report.stopped)


@pytest.mark.parametrize("command", ["eval", "worker"])
def test_no_server_is_said(write_task, capsys, command, monkeypatch):
    script, _ = write_task(SHOUT)
    monkeypatch.setattr("kit.track", lambda: None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main([command, script, "--temporal", f"127.0.0.1:{deaf.getsockname()[1]}"]) == 1
    assert "No Temporal server answers at 127.0.0.1" in capsys.readouterr().err


def test_a_failed_run_that_is_started_again_repeats_no_effect(server, start):
    charges, errors = [], [ValueError("a bug")]
    charge = kit.tool(lambda: charges.append(1), name="charge", once=True)

    def pay(state):
        charge()
        if len(charges) == 2 and errors:
            raise errors.pop()
        return {"question": state["question"] + "."}

    builder = StateGraph(State).add_node(pay).add_edge(START, "pay")
    builder.add_conditional_edges("pay", lambda state: END if state["question"] == "..." else "pay")
    run = start(builder.compile(checkpointer=kit.checkpointer("threads.db")), {"question": ""})
    with pytest.raises(kit.KitError, match="a bug"):
        server(run.result())
    again = server(run.durable.start(server.client, {"question": ""}, id=run.handle.id))
    assert (server(again.result())["question"], len(charges)) == ("...", 3)
