import json
from pathlib import Path

import dspy
import pytest

from kit.evaluation.scripts import load_task
from kit.tracking.served import load_tuned

SCRIPT = """
import dspy, kit
from tests.shapes import chain, exact, learner_lm, rows

def build(case{default}):
    ask = kit.node(dspy.Predict("question -> topic"))
    say = lambda state: {{"answer": getattr(state["topic"], case)()}}
    return chain(("ask", ask), ("say", say), checkpointer=kit.checkpointer("own.db"))

task = kit.Task(
    graph=build, metric=exact, train=rows(6), val=rows(6, 100), test=rows(6, 200), lm=learner_lm(),
    optimizer=kit.Race(exact, rows=40), {space}
)
"""


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    monkeypatch.setattr("kit.track", lambda: None)


def test_every_command_takes_a_task_whose_graph_is_a_function(command):
    Path("cases.py").write_text(SCRIPT.format(default="", space='space={"case": ["lower", "upper"]}'))
    assert command("eval cases.py --json")[1]["score"] == 0
    result = command("compile cases.py --json")[1]
    assert result["graph_options"] == json.loads(Path("tuned/cases.json").read_text())["graph_options"]
    tuned = "cases.py --program tuned/cases.json"
    assert command(f"check {tuned}")[0] == 0
    assert "built with case='upper'" in command(f"show {tuned}")[1]
    assert command(f"run {tuned} --json --thread t -i question=hi")[1]["values"]["answer"] == "HI"
    assert " t " in f" {command('threads list cases.py')[1]}".replace("\n", " ")
    with dspy.context(lm=(task := load_task("cases.py")).lm):
        assert load_tuned(task, "tuned/cases.json", None).invoke({"question": "a"}, {"thread_id": "u"})["answer"] == "A"


@pytest.mark.parametrize("values", ["title,upper", '["upper"]'])
def test_the_flag_gives_the_values(command, values):
    Path(script := f"flag{len(values)}.py").write_text(SCRIPT.format(default='="lower"', space=""))
    assert command(f"compile {script} --json --space case={values}")[1]["graph_options"] == {"case": "upper"}
