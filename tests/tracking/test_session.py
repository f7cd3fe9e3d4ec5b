import asyncio
import logging
import os
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import dspy
import mlflow
import pytest

from kit import tracking
from kit.errors import KitError
from kit.testing import scripted_lm
from kit.tracking import helper, writer
from kit.tracking.session import current_session
from tests.tracking.shapes import line, shape

GRAPH = """
from langgraph.graph import START, StateGraph
graph = StateGraph(dict).add_node("a", lambda state: state).add_edge(START, "a").compile()
"""


def count(folder, table):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_until_tracking_is_on_mlflow_is_not_even_imported(python, tmp_path):
    python("""
        import sys
        from kit import tracking
        with tracking.run("eval", {"a": 1}) as run, tracking.untraced(), tracking.row_trace("row", {}) as row:
            row.finish({}, {"score": 1})
            run.figure("plot.png", None)
            run.table("rows.json", None)
        tracking.flush()
        assert (run.id, row.id, "mlflow" in sys.modules) == (None, None, False)
    """)
    assert list(tmp_path.iterdir()) == []


def test_track_works_from_any_thread_or_task_and_untrack_undoes_it(tmp_path, shared_folder):
    graph, environment = line(a=lambda state: {}), dict(os.environ)
    folder = tmp_path / "odd ?name 100%"

    async def from_a_task():
        tracking.track(folder)

    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, from_a_task()).result()
    tracking.track(folder)
    graph.invoke({})
    with mlflow.start_run() as run:
        mlflow.log_text("mine", "note.txt")
    assert mlflow.get_experiment(run.info.experiment_id).name == tmp_path.name
    tracking.track(shared_folder)
    tracking.untrack()
    graph.invoke({})
    assert count(folder, "trace_info") == 1
    assert [each for each in tmp_path.iterdir() if any(each.iterdir())] == [folder]
    assert list(folder.rglob("note.txt"))
    assert dict(os.environ) == environment


def test_an_applications_collector_does_not_take_the_traces(shared_folder, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        tracking.track(shared_folder)
        with tracking.row_trace("row", {}) as row:
            pass
        assert shape(tracking.read_trace(row.id)) == "row"


def test_what_mlflows_own_exporter_sends_is_masked_too(shared_folder, monkeypatch):
    def leak(state):
        mlflow.update_current_trace(tags={"note": f"password={state['question']['password']}"})
        raise ValueError(f"password={state['question']['password']}")

    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_TRACE_LOGGING", "false")
    tracking.track(shared_folder)
    with pytest.raises(ValueError, match="hunter22"):
        line(leak=leak).invoke({"question": {"password": "hunter22"}})
    assert not current_session().exporter._replaces_mlflows
    trace = mlflow.get_trace(mlflow.get_last_active_trace_id())
    assert (shape(trace), trace.info.state) == ("LangGraph(leak)", "ERROR")
    assert trace.data.spans[1].events[0].attributes["exception.message"] == "password=[REDACTED]"
    assert "hunter22" not in trace.to_json()


def test_traces_follow_a_later_set_experiment(traces, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # MLflow sets it; this has it restored.
    other = mlflow.set_experiment("another")
    mlflow.trace(line(a=lambda state: {}).invoke, name="mine")({})
    assert [(trace.info.experiment_id, shape(trace)) for trace in traces()] == [
        (other.experiment_id, "mine(LangGraph(a))")
    ]


def test_no_trace_is_lost_under_load_and_little_waits(traces, monkeypatch):
    monkeypatch.setattr(writer, "DELAY_SECONDS", 600)
    monkeypatch.setattr(writer, "MOST_TRACES", 16)
    graph, session = line(a=lambda state: {}, b=lambda state: {}), current_session()

    def invoke(number):
        graph.invoke({"question": number})
        return len(session.writer._pending)

    with ThreadPoolExecutor(64) as pool:
        assert max(pool.map(invoke, range(150))) <= 16 + 64
    assert [shape(trace) for trace in traces()] == ["LangGraph(a b)"] * 150
    assert (session.exporter._open_roots, session.exporter._outputs) == ({}, {})


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs a second core")
def test_a_second_process_stores_a_heavy_load_and_its_death_loses_nothing(traces, monkeypatch):
    graph, second = line(a=lambda state: {}), current_session().writer._helper
    second.start()
    assert second._ready.wait(120)
    with monkeypatch.context() as patch:
        patch.setattr(helper, "write", None)
        graph.invoke({})
        assert len(traces()) == 1
    second._process.kill()
    graph.invoke({})
    assert [shape(trace) for trace in traces()] == ["LangGraph(a)"] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_loses_no_trace(tmp_path, method):
    (tmp_path / "app.py").write_text(
        GRAPH
        + f"""
import multiprocessing, kit
kit.track()

def work(number):
    return graph.invoke({{"n": number}})

if __name__ == "__main__":
    work(-1)
    with kit.tracking.row_trace("row", {{}}), multiprocessing.get_context({method!r}).Pool(2) as pool:
        pool.map(work, range(10))
"""
    )
    subprocess.run([sys.executable, "app.py"], check=True, timeout=300)
    assert (count(tmp_path / "mlruns", "trace_info"), count(tmp_path / "mlruns", "spans")) == (12, 23)


def test_autologging_turned_on_later_changes_nothing(python):
    python("""
        import asyncio, dspy, kit, mlflow
        from kit.testing import scripted_lm
        from tests.tracking.shapes import line, shape

        kit.track()
        mlflow.langchain.autolog()
        mlflow.dspy.autolog()
        dspy.configure(lm=scripted_lm({"answer": "Ada"}))
        ask = dspy.Predict("question -> answer")
        graph = line(ask=lambda state: dict(ask(question="Who?")))
        asyncio.run(graph.ainvoke({}))
        graph.invoke({})
        dspy.BootstrapFewShot().compile(ask, trainset=[dspy.Example(question="Who?").with_inputs("question")])
        mlflow.flush_trace_async_logging()
        call = "Predict.forward(ScriptedLM.__call__)"
        found = sorted(map(shape, mlflow.search_traces(return_type="list")))
        assert found == [f"LangGraph(ask({call}))"] * 2 + [call], found
    """)


def test_it_is_mlflows_autologging_and_leaves_dspys_settings_to_the_user(traces, tmp_path):
    from mlflow.utils.autologging_utils import autologging_is_disabled

    assert not (autologging_is_disabled("dspy") or autologging_is_disabled("langchain") or dspy.settings.track_usage)
    tracking.untrack()
    assert (autologging_is_disabled("langchain"), dspy.settings.callbacks) == (True, [])
    dspy.Predict("question -> answer")(question="Who?", lm=scripted_lm({"answer": "Ada"}))
    assert list(tmp_path.iterdir()) == []


def test_processes_share_a_new_store_and_lose_nothing_at_exit(tmp_path):
    script = (
        GRAPH
        + """
import multiprocessing, sys, threading, time, kit

sys.addaudithook(lambda event, details: event == "socket.getaddrinfo" and print("contacted", details))
kit.track()
for number in range(20):
    graph.invoke({"n": number})
child = multiprocessing.get_context("fork").Process(target=graph.invoke, args=[{}])
child.start()
child.join()
half_read = graph.stream({})
next(half_read)
threading.Thread(target=lambda: (threading.main_thread().join(), graph.invoke({}))).start()
"""
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "PYTEST_"))}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) for _ in range(2)]
    assert [process.communicate(timeout=300)[0] for process in processes] == ["", ""]
    assert (count(tmp_path / "mlruns", "trace_info"), count(tmp_path / "mlruns", "spans")) == (46, 92)


def test_stock_autologging_and_genai_evaluate_add_no_second_copy(python):
    python(
        GRAPH
        + """
import kit, mlflow
from mlflow.genai import scorer

mlflow.langchain.autolog()
kit.track()
graph.invoke({})
mlflow.flush_trace_async_logging()
assert [len(trace.data.spans) for trace in mlflow.search_traces(return_type="list")] == [2]
result = mlflow.genai.evaluate(
    [{"inputs": {"n": n}} for n in range(3)],
    predict_fn=lambda n: graph.invoke({"n": n}),
    scorers=[scorer(lambda outputs: outputs["n"], name="n")],
)
assert result.metrics["n/mean"] == 1
found = mlflow.search_traces(return_type="list", run_id=result.run_id)
assert [[span.name for span in trace.data.spans].count("a") for trace in found] == [1] * 3
assert [len(trace.info.assessments) for trace in found] == [1] * 3
"""
    )


def test_a_folder_that_cannot_hold_a_store_is_named(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "spoilt").mkdir()
    (tmp_path / "spoilt" / "mlflow.db").write_text("not a database" * 100)
    for folder, cause in (("file/mlruns", "Not a directory"), ("spoilt", "not a database")):
        with pytest.raises(KitError, match=f"Cannot keep runs in .*{folder}: .*{cause}"):
            tracking.track(folder)
    assert not tracking.is_tracking()


def test_a_read_only_folder_is_named(traces, tmp_path):
    (tmp_path / "locked").mkdir(mode=0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root can write anywhere.
    try:
        with pytest.raises(KitError, match=r"Cannot keep runs in .*locked: Permission denied"):
            tracking.track(tmp_path / "locked")
    finally:
        os.seteuid(user)


def test_the_tracking_uri_wins_and_a_bad_one_is_named(traces, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.get_tracking_uri())
    tracking.track(experiment="by-uri")
    line(a=lambda state: {}).invoke({})
    assert len(traces()) == 1
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://user:hunter2@localhost")
    with pytest.raises(KitError, match=r"MLFLOW_TRACKING_URI is nothing://user:\[REDACTED\]") as raised:
        tracking.track()
    assert "hunter2" not in str(raised.value)


def test_the_libraries_own_logs_are_masked_while_tracking(traces, capsys):
    try:
        raise ValueError("password=hunter22")
    except ValueError:
        logging.getLogger("dspy.anything").exception("Failed with %s", "password=hunter22")
    assert capsys.readouterr().err.count("password=[REDACTED]") == 3  # The message, the source line and the error.
