"""Real traces of live graphs, written by `kit.track()` or by MLflow alone, with feedback as people give it."""

import asyncio
import contextlib
import json
import operator
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, TypedDict

import dspy
import mlflow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from mlflow.entities import AssessmentSource
from pydantic import BaseModel

import kit
from kit.cli.main import main
from kit.evaluation.traces.reading import read_traces
from kit.evaluation.traces.review import write_for_review
from kit.optimize.splits import hold_out
from kit.testing import scripted_lm
from kit.tracking import production
from tests.evaluation.test_conversations import agent, one_node

REPLY = kit.graders.exact_match("messages", "answer")


@pytest.fixture
def live(shared_folder):
    kit.track(shared_folder, experiment=uuid.uuid4().hex)


def on(thread):
    # Given no metadata, LangGraph 1.2.0 traces all of an agent's runs under its first thread's id.
    return {"configurable": {"thread_id": thread}, "metadata": {"app": "shop"}}


def person(name):
    return AssessmentSource("HUMAN", name)


def last():
    mlflow.flush_trace_async_logging()
    return mlflow.get_last_active_trace_id()


def thumb(value, name="user_feedback", **options):
    return mlflow.log_feedback(trace_id=last(), name=name, value=value, **options)


def correct(value, name="expected_response", **options):
    return mlflow.log_expectation(trace_id=last(), name=name, value=value, **options)


class Question(BaseModel):
    question: str
    answer: str = ""


SHOUT = one_node(Question, lambda state: {"answer": state.question.upper()})


def ask(question, graph=SHOUT):
    graph.invoke({"question": question})


def labels(**options):
    return {row.question: row.get("answer") for row in kit.examples_from_traces(**options)}


def serve_a_day():
    """Every way to call a live agent. Run by two tests: under `kit.track()`, and under MLflow's autologging alone."""
    shop = agent(checkpointer=InMemorySaver())
    shop.invoke({"messages": "How much?"}, on("a"))
    shop.invoke({"messages": "The lamp"}, on("a"))
    thumb(True)
    shop.invoke({"messages": [("user", "The mug")]}, on("a"))
    thumb(False, rationale="In dollars, please.")
    list(shop.stream({"messages": "The rug"}, on("b"), stream_mode="messages"))
    thumb(False)
    correct("It costs 2 euros.")
    asyncio.run(shop.ainvoke({"messages": "The clock"}, on("c")))
    thumb("yes")
    mlflow.trace(lambda text: shop.invoke({"messages": text}, on("d"))["messages"][-1].text)("The kettle")
    thumb(1)
    careful = agent(checkpointer=InMemorySaver(), middleware=[HumanInTheLoopMiddleware({"price": True})])
    careful.invoke({"messages": "The tent"}, on("it's e"))
    thumb(True)  # Of a run that has not answered yet.
    edit = {"type": "edit", "edited_action": {"name": "price", "args": {"item": "big tent"}}}
    careful.invoke(Command(resume={"decisions": [edit]}), on("it's e"))
    thumb(True)
    with contextlib.suppress(ZeroDivisionError):
        agent(lambda prompt: 1 / 0, checkpointer=InMemorySaver()).invoke({"messages": "The hat"}, on("f"))
    correct("It costs 3 euros.")
    kit.evaluate(SHOUT, lambda e, p: True, kit.examples([{"question": "a row"}], inputs="question"))
    correct("A ROW")


def check_the_day():
    reading = read_traces()
    assert [(row.messages[-1]["content"], row.get("answer"), row.thread_id) for row in reading.rows] == [
        ("The lamp", "It costs 4 euros.", "a"),
        ("The mug", None, "a"),
        ("The rug", "It costs 2 euros.", "b"),
        ("The clock", "It costs 5 euros.", "c"),
        ("The kettle", "It costs 6 euros.", "d"),
        ("The tent", reading.rows[5].served, "it's e"),
        ("The hat", "It costs 3 euros.", "f"),
    ]
    mug, tent = reading.rows[1], reading.rows[5]
    assert (mug.thumb, mug.feedback, mug.served) == ("down", "In dollars, please.", "It costs 3 euros.")
    assert [turn["role"] for turn in mug.messages] == [*["user", "assistant"] * 2, "tool", "assistant", "user"]
    assert reading.left_out["are from evaluations"] == 1
    assert reading.traces == len(reading.rows) + reading.left_out.total()

    report = kit.evaluate(agent(), REPLY, [row for row in reading.rows if row is not tent], real_tools=["price"])
    assert [row.score for row in report.rows] == [1, 0, 1, 1, 1] and "Left out 1 row" in str(report)
    careful = agent(middleware=[HumanInTheLoopMiddleware({"price": True})])
    assert "8 euros" in tent.answer and kit.evaluate(careful, REPLY, [tent], real_tools=["price"]).score == 1


def test_a_live_agents_day_under_the_kit(live):
    serve_a_day()
    check_the_day()


def test_the_same_day_under_mlflow_alone_read_by_another_process():
    start = "import mlflow, kit; from tests.evaluation.test_traces import *\n"
    serve = "mlflow.langchain.autolog(); mlflow.dspy.autolog(); serve_a_day()\n"
    serve += "ask('sk-ant-api03-' + 'Zx9Qw7' * 8); correct('No.'); mlflow.set_trace_tag(last(), 'kind', 'key')"
    read = """assert 'Zx9Qw7' not in str(kit.examples_from_traces(filter="tags.kind = 'key'")[0].question)\n"""
    read += (
        "mlflow.MlflowClient().delete_traces('0', trace_ids=[kit.examples_from_traces()[-1].trace_id]); check_the_day()"
    )
    for source in (serve, read):
        paths = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
        done = subprocess.run([sys.executable, "-c", paths + start + source], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_overridden_and_conflicting_assessments(live):
    ask("changed mind"), thumb(False), thumb(True)
    ask("overridden")
    mlflow.override_feedback(
        trace_id=last(), assessment_id=thumb(True).assessment_id, value=False, source=person("lead")
    )
    ask("split"), thumb(True, source=person("a")), thumb(False, source=person("b"))
    ask("settled"), thumb(True, source=person("a")), thumb(False, source=person("b")), correct(42.0, "answer")
    ask("disputed"), correct("x", source=person("a")), correct("y", source=person("b"))
    ask("corrected twice"), correct("x"), correct({"answer": "y"})
    ask("by a judge"), thumb(True, source=AssessmentSource("LLM_JUDGE", "model"))
    ask("toxic"), thumb(True, "is_toxic")
    ask("one star"), thumb(1, "rating")
    ask("five stars"), thumb(5, "rating")
    ask("of a step"), thumb(True, span_id=mlflow.get_trace(last()).data.spans[1].span_id)
    ask("from the UI"), thumb(False, "User feedback", span_id=mlflow.get_trace(last()).data.spans[0].span_id)
    thumb("Too loud.", "mlflow.notes", source=person("a"))
    reading = read_traces()
    assert {row.question: row.get("answer") for row in reading.rows} == {
        "changed mind": "CHANGED MIND",
        "overridden": None,
        "settled": 42,
        "corrected twice": "y",
        "from the UI": None,
    }
    assert reading.rows[-1].feedback == "Too loud." and "'is_toxic', 'rating' was not read" in reading.notes[0]
    assert (reading.left_out["have opposite thumbs"], reading.left_out["have corrections that differ"]) == (1, 1)
    stars = labels(thumb=lambda feedback: feedback.value >= 4 if feedback.name == "rating" else None)
    assert (stars["one star"], stars["five stars"]) == (None, "FIVE STARS")


def test_duplicates_make_one_row_and_a_correction_outweighs_a_thumb(live):
    ask("same"), thumb(True)
    first = last()
    ask("same"), thumb(True)
    ask("fixed"), correct("right")
    ask("Fixed "), thumb(True)
    for value in (True, False, False):
        ask("mostly down"), thumb(value)
    ask("tied"), thumb(True), ask("tied"), thumb(False)
    assert labels() == {"same": "SAME", "fixed": "right", "mostly down": None}
    assert kit.examples_from_traces()[0].trace_id == first


class Notes(TypedDict):
    question: str
    history: Annotated[list, operator.add]
    answer: str


def test_a_later_turn_of_a_dspy_graph_runs_with_what_its_thread_held(live):
    model = scripted_lm(lambda prompt: {"answer": prompt.inputs["question"].upper()})

    def node(state):
        text = " ".join([*state["history"], state["question"], interrupt("And?"), interrupt("Then?")])
        return {
            "history": [state["question"]],
            "answer": dspy.Predict("question -> answer")(question=text, lm=model).answer,
        }

    graph = one_node(Notes, node, checkpointer=InMemorySaver())
    for question in "ab":
        paused = graph.invoke({"question": question}, on(7))
        graph.invoke(Command(resume={paused["__interrupt__"][0].id: "x"}), on(7))
        graph.invoke(Command(resume="y"), on(7))
        thumb(True)
    rows = kit.examples_from_traces()
    assert [row.answer for row in rows] == ["A X Y", "A B X Y"]
    for name in ("rows.csv", "rows.jsonl"):
        write_for_review(name, rows)
        assert kit.evaluate(graph, kit.graders.exact_match(), kit.examples(name, inputs="question")).score == 1


def test_a_run_that_was_resumed_after_a_crash(live):
    outcomes = iter([0, 1])
    graph = one_node(Notes, lambda state: {"answer": str(1 // next(outcomes))}, checkpointer=InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"question": "q"}, on("t"))
    graph.invoke(None, on("t"))
    thumb(True)
    assert labels() == {"q": "1"}


def test_a_resume_is_not_joined_to_another_run_when_its_start_is_missing(live):
    graph = agent(checkpointer=InMemorySaver(), middleware=[HumanInTheLoopMiddleware({"price": True})])
    graph.invoke({"messages": "How much?"}, on("t"))
    with kit.tracking.untraced():
        graph.invoke({"messages": "The lamp"}, on("t"))
    graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), on("t"))
    thumb(True)
    with pytest.raises(kit.KitError, match="resume a run whose start is not stored"):
        kit.examples_from_traces()


def test_a_state_with_defaults_and_a_module_with_no_graph(live):
    SHOUT.invoke(Question(question="a")), thumb(True)
    with dspy.context(lm=scripted_lm({"answer": "B"})):
        dspy.Predict("question -> answer")(question="b"), thumb(True)
    rows = kit.examples_from_traces()
    assert [(dict(row.inputs()), row.answer) for row in rows] == [({"question": "a"}, "A"), ({"question": "b"}, "B")]


def test_pages_miss_and_repeat_nothing_while_traces_arrive(live):
    for time in (1, 2, 2, 2, 2, 2, 3, 3, 4):
        mlflow.start_span_no_context("run", start_time_ns=time * 10**9).end()
    with production.experiments() as [experiment]:
        seen = []
        for info in experiment.infos(page_size=2):
            seen.append(info.trace_id)
            ask("meanwhile"), last()
    assert len(seen) == len(set(seen)) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": "tags.plan = 'pro'"}, "No trace makes a row. Read 0 traces"),
        ({"filter": "plan is pro"}, "Cannot read the traces"),
        ({"experiment": "other"}, "There is no experiment 'other'"),
        ({"label": "question"}, "'question' is an input"),
        ({"label": "feedback"}, "has its own column 'feedback'"),
        ({"label": 3}, "`label` must be a name"),
        ({"label": {"a": "a", "b": "b"}}, "No output holds 'a', 'b'"),
        ({"inputs": "text"}, "1 have other inputs"),
    ],
)
def test_what_goes_wrong_is_named(live, options, message):
    ask("a"), thumb(True)
    with pytest.raises(kit.KitError, match=message):
        kit.examples_from_traces(**options)


def trace_row(question, thread=None, thumb="up", **fields):
    about = {"served": "OLD", "thumb": thumb, "feedback": None, "thread_id": thread, "trace_id": f"tr-{question}"}
    return kit.examples([{"question": question} | about | fields], inputs="question")[0]


@given(st.lists(st.tuples(st.integers(0, 60), st.none() | st.integers(0, 30)), min_size=25, max_size=60))
def test_no_thread_or_input_spans_two_splits(pairs):
    rows = [trace_row(f"q{number}", thread) for number, thread in pairs] + [trace_row(name) for name in "abc"]
    for splits in (kit.split_examples(rows).values(), hold_out(rows, 0)):
        assert all(splits)
        for name in ("thread_id", "question"):
            found = [{row[name] for row in split} - {None} for split in splits]
            assert sum(map(len, found)) == len(set().union(*found))


def test_a_row_keeps_its_split_as_traces_arrive_and_a_shared_thread_is_refused():
    rows = [trace_row(f"q{n}", f"t{n // 2}", answer=f"Q{n}") for n in range(200)]
    early, later = kit.split_examples(rows[:60]), kit.split_examples(rows)
    assert all(split == later[name][: len(split)] for name, split in early.items())
    with pytest.raises(kit.KitError, match="train and test share the thread 't2'"):
        kit.compile(SHOUT, kit.graders.exact_match(), train=rows[:5], test=rows[5:])


def test_a_thumbs_down_goes_to_the_judge_with_its_comment():
    rows = [trace_row("a", answer="A"), trace_row("b", thumb="down", feedback="Too loud.")]
    model = scripted_lm({"reason": "It shouts.", "passed": False})
    judge = kit.graders.judge("The reply is polite.", lm=model)
    report = kit.evaluate(SHOUT, kit.graders.or_judge(kit.graders.exact_match(), judge), rows)
    assert [row.score for row in report.rows] == [1, 0] and "Too loud." in report.rows[1].feedback
    assert len(model.prompts) == 1 and "Too loud." in model.prompts[0].text
    assert len(kit.evaluate(SHOUT, judge, rows).rows) == 2
    assert len(kit.evaluate(SHOUT, lambda e, p: p.answer == e.answer, rows).rows) == 1
    with pytest.raises(kit.KitError, match=r"has no 'anser'.*or_judge"):
        kit.evaluate(SHOUT, kit.graders.exact_match("answer", "anser"), rows)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_reviewers_edits_stay_and_an_empty_label_is_none(name):
    rows = [trace_row("=1+1", answer="wrong"), trace_row("b", thumb="down"), trace_row("c", "t", answer="C")]
    assert write_for_review(name, rows[:2]) == (2, [])
    Path(name).write_text(Path(name).read_text().replace("wrong", "=1+1"))
    assert write_for_review(name, rows) == (1, [])
    read = kit.examples(name, inputs="question")
    assert [dict(row) for row in read[1:]] == [dict(row) for row in rows[1:]]
    assert [row.score for row in kit.evaluate(SHOUT, kit.graders.exact_match(), read).rows] == [1, 1]
    Path(name).write_text(Path(name).read_text().replace("down", "dwon"))
    with pytest.raises(kit.KitError, match="has the thumb 'dwon'"):
        kit.examples(name, inputs="question")


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_deleted_row_stays_out_until_its_feedback_changes(name):
    def delete(text):
        Path(name).write_text("".join(line for line in Path(name).read_text().splitlines(True) if text not in line))

    rows = [trace_row(question, answer="old") for question in ("kept", "dropped", "third")]
    write_for_review(name, rows)
    delete("dropped")
    assert write_for_review(name, rows) == (0, [])
    corrected = [trace_row(question, answer="new") for question in ("kept", "dropped")]
    assert write_for_review(name, corrected) == (1, [rows[0].trace_id])
    delete("kept")
    assert write_for_review(name, corrected) == (1, [])
    assert [row.answer for row in kit.examples(name, inputs="question")] == ["old", "new", "new"]
    Path(name).unlink()
    assert write_for_review(name, rows) == (3, [])


def strict_after_examples(prompt):
    """Simulated: it passes everything until it is shown a verdict of fail, and then fails what is shouted."""
    has_seen_a_fail = any(str(demo.get("passed")) == "False" for demo in prompt.demos)
    return {"reason": "So it seems.", "passed": not (has_seen_a_fail and prompt.inputs["response"].isupper())}


def test_a_judge_is_compiled_on_thumbs_and_never_sees_those_that_measure_it():
    rows = [
        trace_row(f"q{n}", f"t{n // 2}", *(["down"] if n % 2 else []), served=f"NO {n}" if n % 2 else f"yes {n}")
        for n in range(60)
    ]
    rows = [row.copy(feedback=f"comment {n}.").with_inputs("question") for n, row in enumerate(rows)]
    model, held_out = scripted_lm(strict_after_examples), kit.split_examples(rows)["test"]
    judge = kit.graders.judge("The reply is good.", lm=model)
    result = asyncio.run(kit.acompile_judge(judge, rows))
    assert (result.before.rate, result.before.kappa, result.after.rate) == (0.5, 0, 1)
    assert result.after.rows == len(held_out) and "Before: The judge agrees on 50%" in str(result)
    assert not [row for row in held_out for prompt in model.prompts if row.feedback in prompt.text]

    result.save("judge.json")
    loaded = kit.graders.judge("The reply is good.", lm=model, program="judge.json")
    assert [each.agreement(held_out).rate for each in (judge, result.judge, loaded)] == [0.5, 1, 1]
    report = kit.evaluate(SHOUT, loaded, rows[:2])
    assert (report.score, report.per_row["calls"], len(report.judges)) == (0, 0, 1)


TASK = """
import kit
from tests.evaluation.test_conversations import agent, copies_demos

graph = agent(copies_demos)
task = kit.Task(graph=graph, metric=kit.graders.exact_match("messages", "reply"), real_tools=["price"])
whole_call = kit.graders.tool_calls("tool", args="args")
calls = kit.Task(graph=graph, metric=whole_call, real_tools=["price"], from_traces=True)
"""


def test_the_commands_review_and_compile_a_live_agents_traces(capsys):
    def run(*arguments):
        code = main([*arguments, "--json"])
        return code, json.loads(capsys.readouterr().out)

    assert "There are no traces" in run("traces")[1]["error"]
    Path("shop.py").write_text(TASK)
    kit.track()
    graph = agent(checkpointer=InMemorySaver())
    for number in range(32):
        graph.invoke({"messages": f"The {'x' * (number % 2) * 5}{number}"}, on(f"t{number}"))
        thumb(number > 0)
    ask("of another graph"), thumb(True)
    kit.tracking.untrack()

    code, listed = run("traces", "shop.py", "--out", "rows.csv")
    assert (code, listed["added"], listed["left_out"]) == (0, 32, {"have other inputs": 1})
    code, direct = run("compile", "shop.py", "--from-traces")
    assert code == 0 and direct["before"]["score"] < direct["after"]["score"] == 1
    reviewed = run("eval", "shop.py", "--data", "rows.csv", "--inputs", "messages", "--program", direct["program"])[1]
    assert (reviewed["score"], reviewed["rows"]) == (1, direct["after"]["rows"])
    assert run("eval", "shop.py:calls")[1]["score"] == 1
    assert run("traces", "shop.py", "--out", "rows.csv")[1]["added"] == 0
    assert "Add --from-traces" in run("eval", "shop.py", "--thumb", "ok")[1]["error"]
