import json
import shlex
import sys
from pathlib import Path

import dspy
import pytest

import kit
from kit.cli.main import main

APP = """
from pathlib import Path
from typing import TypedDict

import dspy
from langgraph.graph import START, StateGraph

import kit
from kit.testing import scripted_lm


class State(TypedDict):
    order: str
    draft: str
    receipt: object


@kit.tool(approve=True, stand_in=lambda order, text: "not really")
def send(order: str, text: str):
    if Path("crash").exists():
        raise KeyboardInterrupt
    with open("outbox", "a") as file:
        print(order, file=file)
    return "sent"


def mail(state):
    if Path("outage").exists():
        raise OSError("no route")
    return {"receipt": send(order=state["order"], text=state["draft"])}


builder = StateGraph(State).add_sequence([("write", kit.node(dspy.Predict("order -> draft"))), mail])
task = kit.Task(graph=builder.add_edge(START, "write").compile(), lm=scripted_lm({"draft": "Sorry\\x1b[2K"}))
"""


@pytest.fixture
def command(capsys, monkeypatch):
    Path("mail_app.py").write_text(APP)
    monkeypatch.setattr(kit, "track", lambda: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(dspy, "configure", lambda lm: monkeypatch.setitem(settings, "lm", lm))
    settings = sys.modules["dspy.dsp.utils.settings"].main_thread_config

    def run(line, status=0):
        code = main(shlex.split(line.replace("APP", "mail_app.py")))
        out, run.errors = capsys.readouterr()
        assert code == status, run.errors
        return json.loads(out) if "--json" in line else out

    yield run
    sys.modules.pop("mail_app", None)


def suggested(text):
    return next(line.partition("kit threads")[2] for line in text.splitlines() if "kit threads" in line)


def test_a_tuned_thread_is_not_offered_an_untuned_command(command):
    command("run APP -i order=1 --thread plain")
    app = sys.modules["mail_app"]
    kit.GraphProgram(app.task.graph).discover(kit.examples([{"order": "1"}], inputs="order")).save("tuned.json")
    command("run APP -i order=2 --thread tuned --program tuned.json")
    assert "--program" not in command("threads show APP plain")
    command(f"threads {suggested(command('threads show APP tuned'))}", status=1)
    assert "Cannot read FILE.json" in command.errors and not Path("outbox").exists()
    assert command("threads list --status done").startswith("No done threads")
    assert "problem:" in command("threads edit APP plain --set '{\"order\": []}'", status=1)


def test_a_thread_of_another_graph_is_neither_answered_nor_swept_away(command):
    Path("asking_app.py").write_text(
        "from langgraph.func import entrypoint\nfrom langgraph.types import interrupt\n"
        "graph = entrypoint()(lambda inputs: interrupt('Go on?'))"
    )
    command("run asking_app.py:graph -i order=1 --thread other")
    command("threads approve APP other", status=1)
    assert "a node that this graph lacks" in command.errors
    command("threads resume asking_app.py:graph other --answer yes")
    command("run APP -i order=1 --thread own")
    command("threads approve APP own")
    deleted = command("threads prune APP --older-than 0 --delete --json")
    assert (deleted["pruned"], deleted["of_other_graphs"]) == (["own"], ["other"])


def test_a_context_field_that_holds_text_stays_text(command):
    Path("context_app.py").write_text(
        "from typing import TypedDict\nfrom langgraph.graph import StateGraph\n"
        "builder = StateGraph(dict, TypedDict('Context', {'user': str, 'limit': int}))\n"
        "graph = builder.add_node('look', lambda state, runtime: runtime.context).set_entry_point('look').compile()"
    )
    thread = command("run context_app.py:graph -i a=1 --context user=42 --context limit=42 --json")
    assert thread["values"] == {"user": "42", "limit": 42}


def test_a_run_streams_pauses_and_prints_the_command_that_approves(command):
    out = command("run APP -i order=42 --thread 'my order' --db other.db")
    assert "[write] draft: Sorry" in out
    assert 'Approve send {"order": "42"' in out
    assert "\x1b" not in out
    assert "my order  waiting" in command("threads list --db other.db")
    assert "receipt: sent" in command(f"threads {suggested(out)}")
    assert Path("outbox").read_text() == "42\n"


def test_edit_reject_fork_show_and_prune(command):
    command("""run APP --input '{"order": "1"}' --thread t""")
    assert command("threads fork APP t --name copy --json")["status"] == "waiting"
    assert command("threads edit APP copy --state order=2 --json")["waiting"][0]["value"]["args"]["order"] == "2"
    command("threads edit APP copy --set order=3")
    assert "no stock" in command("threads reject APP t --reason 'no stock'")
    assert Path("outbox").read_text() == "3\n"
    assert [moment["step"] for moment in command("threads show APP t --json")["history"]] == [2, 1, 0, -1]
    command("threads fork APP t --at 0 --name early")
    assert command("threads prune APP --older-than 1 --json")["pruned"] == []
    assert sorted(command("threads prune APP --older-than 0 --delete --json")["pruned"]) == ["copy", "t"]
    assert [thread["id"] for thread in command("threads list APP --json")["threads"]] == ["early"]


def test_a_failed_run_says_how_to_resume_and_an_unknown_effect_is_settled(command):
    Path("outage").touch()
    command("run APP -i order=1", status=1)
    Path("outage").rename("crash")
    thread = command(f"threads {suggested(command.errors)} --json")["id"]
    assert command("threads list --status waiting --json")["total"] == 1
    command(f"threads resume APP {thread} --answer true", status=130)
    assert "Unknown whether this ran" in command(f"threads show APP {thread}")
    assert "receipt: by hand" in command(f"threads settle APP {thread} --result 'by hand'")


def test_a_change_of_program_is_said(command):
    command("run APP -i order=1 --thread t")
    task = sys.modules["mail_app"].task
    kit.GraphProgram(task.graph).discover([dspy.Example(order="1").with_inputs("order")]).save("tuned.json")
    assert command("threads approve APP t --program tuned.json --json")["program"]
    assert "last ran with the untuned graph and goes on with program" in command.errors


def test_replay_prints_a_comparison(command):
    command("run APP -i order=1 --thread t")
    out = command("threads replay APP t --trials 8 --state order=2 --action order")
    assert "more often" in next(line for line in out.splitlines() if line.startswith("order = 2"))
    assert command("threads replay APP t --trials 2 --json")["actions"][-1]["name"] == "tool send"
    assert not Path("outbox").exists()
    out = command("threads replay APP t --trials 2 --stand-ins send=pretended --action receipt")
    assert "receipt = pretended" in out and not Path("outbox").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run APP", "--input"),
        ("run APP -i 42", "neither KEY=VALUE"),
        ("threads show APP absent", "no thread 'absent'"),
        ("threads edit APP t", "either --set"),
        ("threads prune APP", "--older-than"),
    ],
)
def test_mistakes_are_explained(command, line, message):
    command(line, status=1)
    assert message in command.errors
    assert "Traceback" not in command.errors
