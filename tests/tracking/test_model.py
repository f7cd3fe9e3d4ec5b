import runpy
import shutil
import sys

import dspy
import mlflow
import pytest

import kit
from kit import tracking
from kit.errors import KitError
from kit.sources import project_files
from kit.testing import scripted_lm
from kit.tracking.source_secrets import refuse_secrets

GRAPH = """
import os
from typing import TypedDict
import dspy
from langgraph.graph import START, StateGraph
from logged_parts.steps import ask

settings = dict(api_key=os.environ.get("ACME_API_KEY"))
State = TypedDict("State", {"question": str, "answer": str})
graph = StateGraph(State).add_node(ask).add_edge(START, "ask").compile()
"""
STEPS = """
import dspy, kit
from . import names

record = kit.tool(lambda text: text, name="record", once=True)

async def ask(state):
    reply = await dspy.Predict(names.SIGNATURE).acall(question=state["question"])
    return {"answer": await record.acall(reply.answer)}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "logged_parts").mkdir(parents=True)
    files = {
        "app.py": GRAPH,
        "logged_parts/steps.py": STEPS,
        "logged_parts/names.py": "SIGNATURE = 'question -> answer'",
    }
    for name, text in (files | {"unrelated.py": ""}).items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith(("logged_parts", "app"))]:
        del sys.modules[name]


def test_a_logged_graph_runs_with_its_tuned_prompts_in_a_new_process(traces, project, python, monkeypatch):
    key = "a key with no telling shape"
    monkeypatch.setenv("ACME_API_KEY", key)
    program = kit.GraphProgram(runpy.run_path(str(project / "app.py"))["graph"], allow_effects=True)
    with dspy.context(lm=scripted_lm({"answer": "Ada"})):
        [predictor] = program.discover([dspy.Example(question="Who?").with_inputs("question")]).predictors()
    predictor.signature = predictor.signature.with_instructions("Tuned instructions.")
    program.save(project / "tuned.json")
    with tracking.run("compile") as run:
        uri = tracking.log_model(f"{project}/app.py:graph", project / "tuned.json")
    assert [model.model_uri for model in mlflow.search_logged_models(output_format="list")] == [uri]
    assert len(mlflow.get_run(run.id).outputs.model_outputs) == 1
    mlflow.artifacts.download_artifacts(uri, dst_path="copy")
    files = [file for file in (project.parent / "copy").rglob("*") if file.is_file()]
    assert not [file for file in files if key.encode() in file.read_bytes() or file.suffix == ".pkl"]
    assert "langgraph-dspy-kit @ file:" in (project.parent / "copy/requirements.txt").read_text()

    shutil.rmtree(project)
    python(f"""
        import dspy, mlflow
        from kit.testing import scripted_lm
        dspy.configure(lm=scripted_lm(lambda prompt: {{"answer": prompt.instructions}}))
        mlflow.set_tracking_uri({mlflow.get_tracking_uri()!r})
        model = mlflow.pyfunc.load_model({uri!r})
        state = {{"question": "Who?", "answer": "Tuned instructions."}}
        assert model.predict({{"question": "Who?"}}) == state
        assert model.predict([{{"question": "Who?"}}] * 2) == [state] * 2
    """)


def test_only_the_files_that_the_graph_imports_are_taken(project):
    assert sorted(map(str, project_files(project / "app.py"))) == [
        "app.py",
        "logged_parts/names.py",
        "logged_parts/steps.py",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "lm = LM(api_key='plain words')",
        "os.environ['ACME_PASSWORD'] = 'plain words'",
        "headers = {'x-api-key': 'plain words'}",
        "url = 'postgresql://app:hunter2@localhost/app'",
        "# old: sk-" + "Q7" * 12,
    ],
)
def test_source_that_holds_a_key_is_refused_by_line(tmp_path, line):
    (tmp_path / "app.py").write_text(f"import os\n{line}\n")
    with pytest.raises(KitError, match=r"app\.py, line 2, holds a key"):
        refuse_secrets(tmp_path / "app.py")


def test_a_wrong_graph_or_program_is_named_before_anything_is_logged(traces, project):
    for graph, cause in (
        ("app.py", "FILE.py:name"),
        ("app.py:other", "nothing named 'other'"),
        ("app.py:graph", "no.json"),
    ):
        with pytest.raises(KitError, match=cause):
            tracking.log_model(f"{project}/{graph}", "no.json")
    assert mlflow.search_logged_models(output_format="list") == []
