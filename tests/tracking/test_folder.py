import json
import shutil
import tarfile
from pathlib import Path

import dspy
import mlflow
import pytest
from packaging.version import Version

from kit import tracking
from kit.testing import scripted_lm
from tests.tracking.shapes import shape


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_or_copied_keeps_its_artifacts_with_it(tmp_path, monkeypatch, carry):
    old, new = tmp_path / "old 100%", tmp_path / "new é"
    tracking.track(old / "mlruns", "project")
    with tracking.run("before") as before:
        before.text("note.txt", "early")
    tracking.untrack()
    carry(old, new)
    monkeypatch.chdir(new)

    assert tracking.read_artifact("before", "note.txt") == "early"
    tracking.track(experiment="project")
    with tracking.run("after") as after:
        after.text("later.txt", "late")
    assert mlflow.artifacts.load_text(f"runs:/{before.id}/note.txt") == "early"
    assert [path.is_relative_to(new) for path in tmp_path.rglob("later.txt")] == [True]
    assert old.exists() == (carry is shutil.copytree)


@pytest.mark.skipif(Version(mlflow.__version__) < Version("3.19"), reason="MLflow 3.19 wrote this store")
def test_a_store_and_a_model_of_the_first_release_open_whole_in_another_folder():
    with tarfile.open(Path(__file__).with_name("fixtures") / "store-0.1.tar.xz") as archive:
        archive.extractall(filter="data")
    tracking.track(experiment="shop")
    [run] = mlflow.search_runs(filter_string="run_name = 'first'", output_format="list")
    [trace] = mlflow.search_traces(run_id=run.info.run_id, return_type="list")
    assert (run.data.metrics["score"], trace.info.assessments[0].value) == (1, 1)
    assert "LangGraph(ask(Predict(scripted)))" in shape(tracking.read_trace(trace.info.trace_id))
    assert "Who?" in json.dumps(json.loads(tracking.read_artifact("first", "report.json")))
    assert mlflow.genai.load_prompt("prompts:/ask@latest").template == "Tuned instructions."

    [logged] = mlflow.search_logged_models(output_format="list")
    with dspy.context(lm=scripted_lm(lambda prompt: {"answer": prompt.instructions})):
        answer = mlflow.pyfunc.load_model(logged.model_uri).predict({"question": "Who?"})["answer"]
    assert answer == "Tuned instructions."
