"""`report` and `heartbeat`, locally and on a server."""

import json
import uuid
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import dspy
import pytest

import kit
from evals import heartbeat, report
from evals.versus.pairs import compare
from evals.versus.temporal import pair
from graphs.heartbeat import BUDGET_SPENT, build
from graphs.store import FileStore
from kit.temporal import DurableGraph
from kit.testing import scripted_lm
from programs.heartbeat import LONGEST_NOTE, MOST_NOTES, Memory, oldest_event, post

falls_back = pytest.mark.skipif(
    version("langgraph").startswith("1.2."), reason="Early in 1.2, LangGraph raises an error that a handler has taken."
)

REPORT = """
import re
from evals import report
from graphs.report import build
from kit.temporal import connection

connection.LEASE_SECONDS = 6

def reply(prompt):
    with open("calls", "a") as calls:
        calls.write(f"{prompt.output_fields[-1]}\\n")
    return {"first": report.names[0], "second": report.names[1], "summary": " ".join(prompt.inputs.get("findings", ()))}

graph = build(report.live, report.archived, report.deliver, kit.checkpointer("threads.db"))
task = kit.Task(graph=graph, lm=scripted_lm(reply))
"""


def reads_the_prompt(prompt):
    words = [word.strip(".?") for word in prompt.inputs.get("request", "").split()]
    names = [word for word in words if word in report.companies] or ["", ""]
    return {"first": names[0], "second": names[1], "summary": " ".join(prompt.inputs.get("findings", ()))}


def alarmed(prompt):
    trouble = any(word in prompt.inputs["event"] for word in ("failed", "due", "stuck"))
    return {
        "action": "notify"
        if trouble and f"notified: {prompt.inputs['event']}" not in prompt.inputs["notes"]
        else "sleep"
    }


@pytest.mark.parametrize(
    ("example", "reply"), [pytest.param(report, reads_the_prompt, marks=falls_back), (heartbeat, alarmed)]
)
def test_an_example_compiles_and_sends_nothing_while_it_is_scored(example, reply, monkeypatch):
    task = example.task
    assert len({repr(row.inputs()) for row in (*task.train, *task.val, *task.test)}) == sum(
        map(len, (task.train, task.val, task.test))
    )
    monkeypatch.setattr(heartbeat.store, "path", Path("memory.db"))
    with dspy.context(lm=scripted_lm(reply)):
        result = kit.compile(task.graph, task.metric, train=task.train, test=task.test, optimizer="labeled")
    assert result.changed and result.after.score == 1
    assert not Path(".kit/outbox.jsonl").exists()


@falls_back
def test_the_reports_searches_both_recover_and_fall_back():
    with dspy.context(lm=scripted_lm(reads_the_prompt)):
        rows = kit.evaluate(report.graph, report.metric, report.task.test).rows
    assert {"founded" in finding for row in rows for finding in row.prediction.findings} == {True, False}


def test_a_worker_killed_after_the_summary_repeats_no_call_and_one_report_is_sent(server, write_task, spawn, until):
    script, task = write_task(REPORT)
    durable = DurableGraph(task.graph, Path(script).stem)
    worker = spawn("-m", "kit", "worker", script, "--temporal", server.address)
    run = server(durable.start(server.client, {"request": "Compare them.", "hold_seconds": 3}, id=script))
    until(lambda: any(e.HasField("timer_started_event_attributes") for e in server(run.handle.fetch_history()).events))
    worker.kill()
    worker.wait()
    assert durable.queue in worker.log.read_text() and not Path(".kit/outbox.jsonl").exists()
    server.serve(lambda: [durable.worker(server.client)])
    state = server(run.result())
    assert state["status"] == "sent" and len(state["findings"]) == 2
    assert Path("calls").read_text().split() == ["second", "summary"]
    assert [json.loads(line)["text"] for line in Path(".kit/outbox.jsonl").read_text().splitlines()] == [
        state["summary"]
    ]


def test_a_worker_killed_inside_an_effect_leaves_the_decision_to_a_person(server, write_task, spawn, until):
    script, task = write_task("""
import os, signal
from kit.temporal import connection
connection.LEASE_SECONDS = 4
def pay():
    open("paid", "a").write("x")
    os.kill(os.getpid(), signal.SIGKILL)
tool = kit.tool(pay, once=True)
graph = chain(("only", lambda state: {"answer": tool()}), checkpointer=kit.checkpointer("threads.db"))
task = kit.Task(graph=graph, lm=learner_lm())
""")
    durable = DurableGraph(task.graph, Path(script).stem)
    worker = spawn("-m", "kit", "worker", script, "--temporal", server.address)
    run = server(durable.start(server.client, {}, id=script))
    until(lambda: worker.poll() is not None)
    server.serve(lambda: [durable.worker(server.client)])
    [request] = server(run.wait())
    assert request.value["kind"] == "unknown_effect"
    server(run.answer(request.id, {"result": "it went through"}))
    assert (server(run.result()), Path("paid").read_text()) == ({"answer": "it went through"}, "x")


@falls_back
def test_the_mini_engine_and_temporal_agree_on_the_report(address):
    assert [(row.agrees, row.detail) for row in compare(pair(address))] == [(True, "")]
    with pair(address).real.work(Path()) as work:
        assert work(2) == {"left": 0}


def test_the_assistant_keeps_its_memory_bounded_and_stops_at_its_daily_budget():
    told, day, store, lm = [], ["monday"], FileStore("memory.db"), scripted_lm(alarmed)
    graph = build(
        lambda text: told.append(text), store, daily_calls=12, today=lambda: day[0], checkpointer=kit.checkpointer()
    )

    def wake():
        with dspy.context(lm=lm):
            return graph.invoke({}, {"configurable": {"thread_id": uuid.uuid4().hex}})["status"]

    assert (wake(), lm.prompts) == ("nothing new", [])
    for event in ["It failed.", "It failed.", *(f"{n} {'is fine ' * 50}" for n in range(10)), "It is due."]:
        post(store, "me", event)
    assert [wake() for _ in range(14)] == ["notified", *["slept"] * 11, BUDGET_SPENT, BUDGET_SPENT]
    notes = Memory.read(store, "me", "monday").notes
    assert (len(lm.prompts), len(notes), max(map(len, notes))) == (12, MOST_NOTES, LONGEST_NOTE)
    day[0] = "tuesday"
    assert (wake(), told) == ("notified", ["It failed.", "It is due."])


def test_a_schedule_wakes_the_assistant(server, until):
    told, store = [], FileStore("memory.db")
    graph = build(lambda text: told.append(text), store, daily_calls=2, checkpointer=kit.checkpointer())
    durable, lm = DurableGraph(graph, uuid.uuid4().hex), scripted_lm(alarmed)
    for event in ("It failed.", "It finished.", "It is due."):
        post(store, "me", event)

    def workers():
        with dspy.context(lm=lm):
            return [durable.worker(server.client)]

    server.serve(workers)
    for every in (timedelta(hours=1), timedelta(seconds=1)):
        schedule = server(durable.schedule(server.client, {"owner": "me"}, id=durable.name, every=every))
    try:
        wakings = until(lambda: server(schedule.describe()).info.recent_actions[3:])
    finally:
        server(schedule.delete())
    assert server(durable.run(server.client, wakings[0].action.workflow_id).result())["status"] == BUDGET_SPENT
    assert (told, len(lm.prompts), oldest_event(store, "me")[1]) == (["It failed."], 2, "It is due.")
