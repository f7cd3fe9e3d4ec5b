import json
import runpy
import shutil
import sys

import dspy
import mlflow
import pytest
from mlflow.pyfunc import scoring_server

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
    assert (project.parent / "copy/artifacts/program.json").read_bytes() == (project / "tuned.json").read_bytes()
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


ECHO = """
import operator
from typing import Annotated, TypedDict
import dspy
from langchain_core.messages import AnyMessage
from langgraph.graph import START, StateGraph, add_messages

class State(TypedDict, total=False):
    question: str
    count: int
    tags: list[str]
    messages: Annotated[list[AnyMessage], add_messages]
    seen: dict

def echo(state):
    seen = {name: repr(value) for name, value in state.items() if name != "messages"}
    if state.get("question") == "Ask.":
        dspy.Predict("question -> answer")(question="Who?")
    if state.get("question") == "Which model?":
        seen = {"model": dspy.settings.lm.model, **dspy.settings.lm.kwargs}
    return {"seen": seen | {"turns": [each.text for each in state["messages"]]} if state["messages"] else seen}

graph = StateGraph(State).add_node(echo).add_edge(START, "echo").compile()
"""


def logged_echo(project, **options):
    (project / "app_echo.py").write_text(ECHO)
    program = kit.GraphProgram(runpy.run_path(str(project / "app_echo.py"))["graph"])
    with dspy.context(lm=scripted_lm({"answer": "Ada"})):
        program.discover([dspy.Example(question="Ask.").with_inputs("question")]).save(project / "tuned.json")
    return mlflow.pyfunc.load_model(
        tracking.log_model(f"{project}/app_echo.py:graph", project / "tuned.json", **options)
    )


def test_the_scoring_server_answers_every_shape_of_request(traces, project):
    from fastapi.testclient import TestClient

    client = TestClient(scoring_server.init(logged_echo(project)))

    def seen(**request):
        response = client.post("/invocations", **request)
        assert response.status_code == 200, response.text
        states = response.json().get("predictions", response.json())
        return [state["seen"] for state in states] if isinstance(states, list) else states["seen"]

    row, other = {"question": "7", "count": 2, "tags": ["a", "b"]}, {"question": "Who?", "count": 3, "tags": ["c", "d"]}
    one, two = ({name: repr(value) for name, value in each.items()} for each in (row, other))
    chat, turns = {"messages": [{"role": "user", "content": "Hi"}]}, {"turns": ["Hi"]}
    for request, expected in [
        ({"inputs": row}, one),
        ({"inputs": {"tags": ["a", "b"]}}, {"tags": "['a', 'b']"}),
        ({"inputs": [row, other]}, [one, two]),
        ({"inputs": {"question": ["a", "b"]}}, [{"question": "'a'"}, {"question": "'b'"}]),
        ({"instances": [row, other]}, [one, two]),
        ({"instances": [{"tags": ["a", "b"]}]}, [{"tags": "['a', 'b']"}]),
        ({"dataframe_records": [row, {"question": "a"}]}, [one, {"question": "'a'"}]),
        ({"dataframe_split": {"columns": list(row), "data": [list(row.values())]}}, [one]),
        (chat, turns),
        ({"inputs": chat}, turns),
        ({"inputs": {"messages": [["user", "Hi"]]}}, turns),
        ({"instances": [chat, chat]}, [turns, turns]),
    ]:
        assert seen(json=request) == expected, request
    csv = {"content": "question,count\n7,2\n", "headers": {"Content-Type": "text/csv"}}
    assert seen(**csv) == [{"question": "'7'", "count": "2"}]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_logged_model_has_the_tested_settings_and_no_key(traces, project, by_name):
    tested = kit.lm("openai/gpt-4o-mini", temperature=0.3, max_tokens=77, stop=["END"], api_key="plain words")
    with dspy.context(lm=tested if by_name else None):
        model = logged_echo(project, lm=tested.model if by_name else tested)
    seen = model.predict({"question": "Which model?"})["seen"]
    assert seen == {"model": tested.model} | {name: v for name, v in tested.kwargs.items() if name != "api_key"}
    assert "plain words" not in json.dumps(model.model_config)
    with pytest.raises(KitError, match="A name cannot rebuild this model"):
        logged_echo(project, lm=scripted_lm({"answer": "Ada"}))
