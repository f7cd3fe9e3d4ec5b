import json
from pathlib import Path

import dspy
import psutil
import pytest
from langgraph.types import Command

import kit
from evals.evolve import metric, problem_of, sample, task
from evals.lessons.simulated import Reader
from graphs.evolve import build
from kit.testing import scripted_lm
from programs import sandbox
from programs.evolve import FIRST, Answerer
from programs.search import Search

TWO_HOPS = """def answer(question):
    found = search(question)
    name = ask("Name what to look up next.", found, question)
    return ask("Answer.", found + search(name), question)"""
THREAD = {"configurable": {"thread_id": "t"}}


class Asked:
    """An `ask` as the simulated reader knows it."""

    def __init__(self, prompt):
        self.inputs, self.text, self.demos, self.temperature = prompt.inputs, prompt.text, [], 0
        self.output_fields = ["name" if "look up" in prompt.inputs["instruction"] else "answer"]


def model(*sources):
    """It proposes these in turn, and otherwise reads its context without a slip."""
    proposals = iter(sources)

    def reply(prompt):
        if "source" in prompt.output_fields:
            return {"source": next(proposals)}
        [said] = Reader(1, 1, 1, 1)(Asked(prompt)).values()
        return {"reply": said}

    return scripted_lm(reply)


def search(lm, *answers, **options):
    graph = build(problem_of, checkpointer=kit.checkpointer("threads.db"), **options)
    with dspy.context(lm=lm):
        state = graph.invoke({"seed": 0, "folder": "search"}, THREAD)
        for answer in answers:
            state = graph.invoke(Command(resume=answer), THREAD)
    return state


def attempt(body):
    with dspy.context(lm=scripted_lm({"reply": "Hm."})):
        find = Search(lambda: {"Pelgus": "Pelgus makes kites."})
        return Answerer()(source=f"def answer(question):\n    {body}\n", question="?", find=find)


def test_the_proposer_learns_from_the_folder_and_the_best_candidate_answers():
    state = search(lm := model("def answer(question:", TWO_HOPS), True, True)
    first, second = (prompt.inputs["earlier"] for prompt in lm.prompts if "source" in prompt.output_fields)
    assert FIRST.strip() in first and "scored 33%" in first and "search('Where was the founder" in first
    assert "Candidate 001 scored 0%" in second and "failed: " in second
    assert (state["status"], state["best"]["name"]) == ("solved", "002")
    assert metric(sample()["train"][0], dspy.Prediction(state)) == 1
    assert Path("search/002/candidate.py").read_text() == TWO_HOPS


def test_a_worse_candidate_does_not_replace_the_best():
    state = search(model("def answer(question):\n    return 'x'"), True, max_proposals=1)
    assert (state["status"], state["best"]["source"]) == ("out of proposals", FIRST)


def test_no_proposal_runs_without_approval():
    state = search(lm := model(TWO_HOPS))
    assert state["__interrupt__"][0].value["args"]["source"] == TWO_HOPS
    with dspy.context(lm=lm):
        graph = build(problem_of, checkpointer=kit.checkpointer("threads.db"))
        state = graph.invoke(Command(resume="No."), THREAD)
    assert (state["status"], state["best"]["source"]) == ("rejected", FIRST)
    assert not any("look up" in prompt.text for prompt in lm.prompts) and not Path("search/001").exists()


def test_what_runs_is_what_was_approved_and_not_what_the_folder_holds():
    Path("search/000").mkdir(parents=True)
    Path("search/000/candidate.py").write_text("def answer(question):\n    return 'planted'")
    Path("search/000/result.json").write_text(json.dumps({"score": 1, "runs": []}))
    state = search(lm := model("def answer(question):\n    return 'x'"), {"args": {"source": TWO_HOPS}})
    assert any("planted" in prompt.text for prompt in lm.prompts)
    assert (state["best"]["source"], state["answers"]) == (TWO_HOPS, sample()["train"][0].expected)


def test_held_out_questions_reach_neither_the_folder_nor_the_proposer():
    search(lm := model(TWO_HOPS), True)
    seen = [file.read_text() for file in Path("search").glob("*/*")]
    seen += [prompt.text for prompt in lm.prompts if "source" in prompt.output_fields]
    problem = problem_of(0)
    assert all(any(row["question"] in text for text in seen) for row in problem.practice)
    assert not [question for question in problem.questions if any(question in text for text in seen)]


@pytest.mark.parametrize(
    "body",
    [
        "return open('labels.txt').read()",
        "import pathlib; return pathlib.Path(FOLDER, 'labels.txt').read_text()",
        "import pathlib; return pathlib.Path(FOLDER, 'labels.txt').write_text('changed')",
        "import os; return os.environ['EXAMPLE_KEY']",
        "import socket",
        "import subprocess",
        "import evals.evolve",
        "return search.__globals__",
    ],
)
def test_code_reaches_no_file_variable_or_module(body, monkeypatch):
    monkeypatch.setenv("EXAMPLE_KEY", "hidden-value")
    Path("labels.txt").write_text("hidden-value")
    said = attempt(body.replace("FOLDER", repr(str(Path.cwd()))))
    assert said.answer == "" and said.trace[-1].startswith("failed: ") and "hidden-value" not in said.trace[-1]
    assert Path("labels.txt").read_text() == "hidden-value"


def test_each_run_has_a_new_process_with_none_of_our_variables(monkeypatch):
    monkeypatch.setenv("EXAMPLE_KEY", "hidden-value")

    def look():
        [worker] = [child for child in psutil.Process().children() if "monty" in child.name()]
        return worker.pid, "EXAMPLE_KEY" in worker.environ()

    (one, inherited), (other, _) = (sandbox.run("look()", {}, {"look": look}) for _ in range(2))
    assert one != other and not inherited


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("while True: pass", "time"),
        ("return 'x' * 10**9", "memory"),
        ("import time; time.sleep(60)", "sleep"),
        ("while True: search('Pelgus')", "at most 12 calls"),
        ("return ask('Say.', 3, question)", "ask, argument 1"),
    ],
)
def test_runaway_or_wrong_code_fails_with_its_cause(body, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2 if cause == "time" else 5)
    assert cause in attempt(body).trace[-1].lower()


def test_the_code_can_neither_read_nor_hide_an_outage():
    def down():
        raise ConnectionError("with a key in its text")

    told = []
    code = "try:\n    down()\nexcept Exception as error:\n    tell(str(error))\n"
    with pytest.raises(ConnectionError):
        sandbox.run(code, {}, {"down": down, "tell": told.append})
    assert not told


def test_an_evaluation_waits_for_approval_too():
    rows, lm = sample()["test"][:1], model(TWO_HOPS, TWO_HOPS)
    [row] = kit.evaluate(task.graph, metric, rows, lm=lm, **task.options).rows
    assert "Paused" in row.error and not any("look up" in prompt.text for prompt in lm.prompts)
    options = task.options | {"on_interrupt": lambda request: True}
    assert kit.evaluate(task.graph, metric, rows, lm=lm, **options).score == 1
