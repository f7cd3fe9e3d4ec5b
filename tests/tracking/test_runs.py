import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import dspy
import mlflow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kit import tracking
from kit.errors import KitError
from kit.testing import scripted_lm
from kit.tracking.prompts import registry_name
from tests.tracking.shapes import line, shape


def test_a_run_records_settings_numbers_versions_and_commit(traces):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    with tracking.run("compile", {"lm": {"model": "m", "temperature": 0.5}}, {"split": "test"}) as parent:
        parent.params({"lm": {"model": "changed"}, "rows": 3})
        with tracking.run("candidate") as child:
            child.metrics({"score": 0.5, "pass@k": 1, "dollars": None}, step=2)
            child.fail()
    outer, inner = mlflow.get_run(parent.id), mlflow.get_run(child.id)
    assert outer.data.params == {"lm.model": "m", "lm.temperature": "0.5", "rows": "3"}
    assert outer.data.tags["version.dspy"] == dspy.__version__
    assert outer.data.tags["mlflow.source.git.commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert inner.data.tags["mlflow.parentRunId"] == parent.id
    assert inner.data.metrics == {"score": 0.5, "pass_k": 1}
    assert (outer.info.status, inner.info.status) == ("FINISHED", "FAILED")
    assert len(mlflow.search_runs()) == 2


def test_ctrl_c_ends_the_run_as_killed(traces):
    with pytest.raises(KeyboardInterrupt), tracking.run("eval") as run:
        raise KeyboardInterrupt
    assert mlflow.get_run(run.id).info.status == "KILLED"


def test_rows_on_other_threads_are_scored_traces_of_the_run(traces):
    def score(number):
        with tracking.row_trace("row", {"n": number}, {"row": number}) as row:
            line(a=lambda state: {}).invoke({})
            row.finish({}, {"score": number, "f1.strict": 0.5}, "Why.", error=None if number else "Unparseable.")

    with mlflow.start_span("outer"), tracking.run("eval") as run, ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda context, number: context.run(score, number), [copy_context(), copy_context()], [0, 1]))
    failed, passed = traces(run_id=run.id)
    assert (shape(passed), passed.info.state, failed.info.state) == ("row(LangGraph(a))", "OK", "ERROR")
    scores = {each.name: (each.value, each.rationale) for each in passed.info.assessments}
    assert scores == {"score": (1, "Why."), "f1_strict": (0.5, None)}
    assert [trace.info.tags["row"] for trace in traces(filter_string="feedback.score < 1")] == ["0"]


def test_a_trace_is_read_back_as_soon_as_it_ends(traces):
    with tracking.row_trace("row", {}) as row:
        line(a=lambda state: {}).invoke({})
    assert shape(tracking.read_trace(row.id)) == "row(LangGraph(a))"
    with pytest.raises(KitError, match="No stored trace has the id 'tr-0'"):
        tracking.read_trace("tr-0")


def test_artifacts_are_read_back_by_name_or_id(traces, caplog):
    with tracking.run("it's 100%") as run:
        run.table("rows.json", iter([{"a": "007", "b": {(1, 2): 3}}, {"b": float("nan"), "a": "é\n"}]))
        run.json("deep/summary.json", {"score": 1})
        run.figure("broken.png", lambda figure: 1 / 0)
        run.figure("race.png", lambda figure: figure.subplots().plot([1, 2]))
    table = {"columns": ["a", "b"], "data": [["007", "{(1, 2): 3}"], ["é\n", None]]}
    assert json.loads(tracking.read_artifact("it's 100%", "rows.json")) == table
    assert json.loads(tracking.read_artifact(run.id[:8], "deep/summary.json")) == {"score": 1}
    assert len(mlflow.load_table("rows.json", run_ids=[run.id])) == 2
    assert {each.path for each in mlflow.MlflowClient().list_artifacts(run.id)} == {"rows.json", "deep", "race.png"}
    assert "division by zero" in caplog.text
    with pytest.raises(KitError, match=r"has no other\.json"):
        tracking.read_artifact(run.id, "other.json")
    with pytest.raises(KitError, match=f"No run has the name 'nope'.*{run.id[:8]}"):
        tracking.read_artifact("nope", "rows.json")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.text(st.sampled_from("a./ :>é\\%\n"), max_size=6))
def test_any_name_is_accepted_for_a_metric(traces, name):
    with tracking.run("names") as run:
        run.metrics({name: 1})
    assert list(mlflow.get_run(run.id).data.metrics.values()) == [1]


def test_instructions_get_a_new_version_only_when_they_change(traces):
    name = "hop/inner:question->query"
    with tracking.run("compile") as run:
        for instructions in ("Ask.", "Ask.", "Ask briefly."):
            run.prompt(name, instructions)
    latest = mlflow.genai.load_prompt(f"prompts:/{registry_name(name)}@latest")
    assert (latest.version, latest.template) == (2, "Ask briefly.")
    assert len(json.loads(mlflow.get_run(run.id).data.tags["mlflow.linkedPrompts"])) == 2


def test_secrets_reach_no_file_and_no_log(tmp_path, monkeypatch, caplog):
    key, variable, field, setting = "sk-" + "Q7" * 12, "from the environment", "in a field", "given to the model"
    monkeypatch.setenv("ACME_TOKEN", variable)
    text = f"{key} {variable}"
    lm = scripted_lm({"answer": text})
    lm.kwargs["api_key"] = setting

    def leak(state):
        dspy.Predict("question -> answer")(question=text, lm=lm)
        with mlflow.start_span(text, attributes={"password": field}) as mine:
            mine.set_inputs({"password": field})
            mlflow.update_current_trace(tags={"note": text}, metadata={"api_key": field}, request_preview=text)
            mlflow.log_expectation(trace_id=mine.trace_id, name="expected", value={"answer": text})
        raise ValueError(f"{text} {setting}")

    tracking.track(tmp_path / "store")
    with tracking.run(text, {"lm": {"api_key": field}, "note": text}, {"note": text}) as run:
        with tracking.row_trace(text, {"password": field}, {"note": text}) as row:
            with pytest.raises(ValueError, match=setting) as raised:
                line(leak=leak).invoke({"question": text}, {"metadata": {"auth_token": field}})
            row.finish(text, {"score": 0}, feedback=text, error=raised.value)
        run.table("rows.json", [{"password": field, "error": text}])
        run.text("program.json", json.dumps({"password": field, "demo": text}))
        run.text("diff.txt", text)
        run.json("summary.json", [text])
        run.prompt("ask", text)
        run.figure("plot.svg", lambda figure: figure.suptitle(text))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())
    assert len(mlflow.get_trace(row.id).data.spans) == 6
    assert len(mlflow.MlflowClient().list_artifacts(run.id)) == 5
    assert [each for each in (key, variable, field, setting) if each.encode() in stored + caplog.text.encode()] == []
