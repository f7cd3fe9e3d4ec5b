"""Rows on workers, against the same rows run locally."""

import random
from pathlib import Path

import dspy
import pytest

import kit
import kit.tracking
from kit.bridge.outcome import outcome_of
from kit.models.retries import ModelRefused
from kit.private.dspy.providers import IS_3_4
from kit.temporal import Fleet
from kit.temporal.payloads import unpack
from kit.testing import scripted_lm
from tests.bridge.pools import pooled
from tests.shapes import learner_lm, mark, rows, two_steps

SHOUT = """
task = kit.Task(
    graph=two_steps(), metric=exact, train=rows(8), val=rows(6, 100), test=rows(6, 200), lm=learner_lm(price=(1, 2))
)
"""
BRANCHES = """
pick, rare = dspy.Predict("question -> topic"), dspy.Predict("topic, question -> answer")
rare.demos = [dspy.Example(topic="a", question="a", answer="a")]

def first(state):
    if state["question"] == "word3":
        raise LookupError("no such word")
    return {"topic": pick(question=state["question"]).topic}

def second(state):
    if state["question"] == "word101":
        return {"answer": rare(**state).answer}
    return {"answer": dspy.Predict(dspy.Signature("topic -> answer", f"About {state['topic']}."))(**state).answer}

def reply(prompt):
    return "garbled" if prompt.inputs.get("question") == "word4" else learner(prompt)

task = kit.Task(
    graph=chain(first, second), metric=exact, train=rows(8), val=rows(4, 100), test=rows(2, 200), lm=scripted_lm(reply),
    checks={"second": lambda example, step: step.update["answer"] == example.answer},
)
"""
POOL = """
from tests.optimize import topics
task = kit.Task(
    graph=topics.classifier(), metric=topics.METRIC, lm=topics.copier(slips=True),
    train=topics.requests(60, 1), test=[*topics.requests(2, 2), *topics.requests(1, 3, "second")],
)
"""
OPTIONS = """
def build(loud):
    ask = kit.node(dspy.Predict("question -> topic"))
    return chain(("ask", ask), *[("shout", lambda state: {"answer": state["topic"].upper()})] * loud)

task = kit.Task(
    graph=build, space={"loud": [False, True]}, metric=lambda e, p: p.get("answer") == e.answer,
    train=rows(6), val=rows(6, 100), test=rows(2, 200), lm=learner_lm(),
)
"""
AGENT = '''
def shout(text: str) -> str:
    """Make it loud."""
    return text.upper()

def reply(prompt):
    done = prompt.tool_results
    name, args = ("submit", {"answer": done[-1]}) if done else ("shout", {"text": "word1"})
    return {"tool_calls": [{"name": name, "args": args}]}

graph = chain(("act", kit.node(dspy.ReAct("question -> answer", tools=[shout]))))
task = kit.Task(
    graph=graph, metric=lambda e, p: True, train=rows(2), test=rows(1, 200), lm=scripted_lm(reply), real_tools=["shout"]
)
'''


@pytest.fixture
def fleet_of(server, write_task):
    def start(source, **options):
        script, task = write_task(source)
        server.serve_rows(script, task, **options)
        return task, lambda: Fleet(server.address, script, task)

    return start


def essentials(report):
    fields = ("index", "score", "status", "error", "failed_at", "outputs", "usage", "key")
    return [[getattr(row, name) for name in fields] for row in report.rows], report.usage, report.interval


def compiled(task, optimizer, **options):
    splits = {"train": task.train, "val": task.val, "test": task.test}
    return kit.compile(
        task.graph, task.metric, **splits, optimizer=optimizer, on_estimate=str, **task.tool_options | options
    )


def test_a_report_is_the_local_one(fleet_of):
    task, fleet = fleet_of(BRANCHES)
    options = {"trials": 2, "checks": task.checks, "keep_calls": True}
    local = kit.evaluate(task.graph, task.metric, task.train, **options)
    with fleet():
        remote = kit.evaluate(task.graph, task.metric, task.train, **options)
    assert essentials(remote) == essentials(local)
    assert remote.errors == local.errors > 0
    assert outcome_of(remote.rows[1].prediction).path == ["first", "second"]
    for name, report in (("local", local), ("remote", remote)):
        report.export_chats(f"{name}.jsonl")
    assert Path("remote.jsonl").read_text() == Path("local.jsonl").read_text() != ""


def test_a_saved_program_is_the_one_that_runs(fleet_of):
    task, fleet = fleet_of(SHOUT)
    mark(kit.GraphProgram(task.graph).discover(task.train[:1])).save("tuned.json")
    with fleet():
        kit.evaluate(kit.load("tuned.json", task.graph), task.metric, task.test[:1])
    assert [(p.instructions, len(p.demos)) for p in task.lm.prompts[-2:]] == [("tuned0", 1), ("tuned1", 1)]


@pytest.mark.parametrize(
    ("source", "optimizer"),
    [
        (BRANCHES, "race"),
        (SHOUT, "bootstrap"),
        pytest.param(
            AGENT, "bootstrap", marks=pytest.mark.skipif(IS_3_4, reason="DSPy 3.4's bootstrap pickles a loop's calls.")
        ),
    ],
    ids=["race", "stock", "agent"],
)
def test_a_seeded_compile_gives_the_local_program(fleet_of, source, optimizer):
    task, fleet = fleet_of(source)
    local = compiled(task, optimizer)
    last_prompt = task.lm.prompts[-1].text
    with fleet():
        remote = compiled(task, optimizer)
    assert remote.program.saved() == local.program.saved()
    assert remote.changed and remote.notes == local.notes
    assert list(map(str, remote.predictors)) == list(map(str, local.predictors))
    assert essentials(remote.after)[0] == essentials(local.after)[0]
    assert len(task.test) > 1 or task.lm.prompts[-1].text == last_prompt


def test_a_graphs_options_are_raced_on_workers(fleet_of):
    task, fleet = fleet_of(OPTIONS)
    with fleet():
        result = compiled(task, kit.Race(task.metric, rows=40), space=task.space)
    assert (result.program.graph_options, result.after.score) == ({"loud": True}, 1)


def test_gepa_runs_its_rows_on_workers_and_learns_from_unparsed_replies(fleet_of, monkeypatch):
    task, fleet = fleet_of(BRANCHES.replace('"word101"', '"never"'))
    results = []
    for place in (dspy.context, fleet):
        reflection = scripted_lm(lambda prompt: "```\nSHOUT it.\n```", name="reflection")
        metric = lambda example, prediction, *rest: float(task.metric(example, prediction))  # noqa: E731
        gepa = dspy.GEPA(metric, max_metric_calls=20, reflection_lm=reflection, add_format_failure_as_feedback=True)
        with place():
            results.append(
                (compiled(task, gepa, workers=1).program.saved(), [prompt.text for prompt in reflection.prompts])
            )
    assert results[0][0] == results[1][0]
    assert "\n".join(results[0][1]) == "\n".join(results[1][1])
    assert any("garbled" in text for text in results[1][1])


def test_a_stock_optimizer_calls_no_model_in_the_caller_after_discovery(server, write_task):
    script, task = write_task(SHOUT)
    with dspy.context(lm=(theirs := learner_lm(price=(1, 2)))):
        server.serve_rows(script, task, other_models=[teacher := learner_lm(name="teacher")])
    with Fleet(server.address, script, task):
        compiled(task, "bootstrap", teacher_lm=learner_lm(name="teacher"))
        with pytest.raises(kit.KitError, match=r"lacks the model.*stranger.*--teacher-lm"):
            compiled(task, "bootstrap", teacher_lm=learner_lm(name="stranger"))
    assert len(task.lm.prompts) == 2 * 4 * 2
    assert teacher.prompts and theirs.prompts


def test_a_cap_on_calls_is_exact_and_a_rerun_pays_for_no_finished_row(fleet_of):
    task, fleet = fleet_of(SHOUT)
    with fleet():
        first = kit.evaluate(task.graph, task.metric, task.train, budget=(budget := kit.Budget(calls=11)))
    assert len(task.lm.prompts) == budget.spent.calls == first.usage.calls == 11
    assert "budget of 11 calls" in str(first.stopped) and 0 < len(first.rows) < 8
    with fleet():
        second = kit.evaluate(task.graph, task.metric, task.train)
    assert second.complete
    assert second.usage.replayed.calls == 2 * len(first.rows)
    assert second.usage.calls == len(task.lm.prompts) - 11 == 2 * (8 - len(first.rows))
    with fleet():  # That run finished, so this one is new, and would see a corpus that had changed since.
        assert kit.evaluate(task.graph, task.metric, task.train).usage.calls == 16


def test_equal_rows_share_a_workflow_only_as_they_would_share_replies(fleet_of):
    task, fleet = fleet_of(SHOUT.replace("price=(1, 2)", "cache=True"))
    with fleet():
        assert "budget" in str(
            kit.evaluate(task.graph, task.metric, task.test[:1] * 9, budget=kit.Budget(calls=0)).stopped
        )
        usage = kit.evaluate(task.graph, task.metric, task.test[:1] * 3).usage
        assert (usage.calls, usage.replayed.calls) == (2, 4)
        with dspy.context(lm=task.lm.copy(cache=False)):
            assert kit.evaluate(task.graph, task.metric, task.test[:1] * 3).usage.calls == 6


@pytest.mark.parametrize("cap", [{"tokens": 1}, {"dollars": 1e-9}])
def test_other_caps_hold_to_within_the_calls_in_flight(fleet_of, cap):
    task, fleet = fleet_of(SHOUT, slots=2)
    with fleet():
        report = kit.evaluate(task.graph, task.metric, task.train, budget=kit.Budget(**cap))
    assert not report.complete and 1 <= report.usage.calls == len(task.lm.prompts) <= 4


def test_long_prompts_and_credentials_stay_out_of_histories(server, fleet_of, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", key := "hunter2-opens-every-door")
    task, fleet = fleet_of("""
import os, random
ask = dspy.Predict("question -> answer")
def node(state):
    extra = {"word0": os.environ["SEARCH_API_KEY"], "word1": random.Random(0).randbytes(2_200_000).hex()}
    return {"answer": ask(question=state["question"]).answer, "topic": extra.get(state["question"], "")}
lm = learner_lm(metadata={"api_token": "also-a-secret"})
task = kit.Task(graph=chain(node), metric=lambda e, p: False, test=rows(3), lm=lm)
""")
    program = kit.GraphProgram(task.graph).discover(task.test[2:])
    demo = random.Random(1).randbytes(600_000).hex()
    program.predictors()[0].demos = [dspy.Example(question=demo, answer="x")]
    with fleet() as workers:
        report = kit.evaluate(program, task.metric, task.test)
    assert [len(row.prediction.topic) for row in report.rows] == [len(key), 4_400_000, 0]
    assert task.lm.prompts[-1].demos[0]["question"] == demo
    histories = [each for each in server.histories(workers.queue) if each.workflow_id.startswith("kit-row-")]
    assert len(histories) == 3
    for history in histories:
        stored = b"".join(event.SerializeToString() for event in history.events)
        receipt = unpack(history.events[-1].workflow_execution_completed_event_attributes.result.payloads[0].data)
        assert len(history.events) <= 11 and len(stored) < 10_000
        assert not [secret for secret in (key, "also-a-secret") if secret in f"{stored} {receipt}"]


def test_each_row_has_one_trace_under_the_callers_run(fleet_of, tmp_path):
    import mlflow

    task, fleet = fleet_of(SHOUT.replace("price=(1, 2)", "cache=True"))
    kit.track(tmp_path / "mlruns")
    with fleet():
        reports = [kit.evaluate(task.graph, task.metric, task.test[:3]) for _ in range(2)]
    for report, has_steps in zip(reports, (True, False), strict=True):
        traces = mlflow.search_traces(run_id=report.run_id, return_type="list")
        assert sorted(trace.info.trace_id for trace in traces) == sorted(row.trace_id for row in report.rows)
        assert all(trace.search_assessments("score") for trace in traces)
        assert {"first" in [span.name for span in trace.data.spans] for trace in traces} == {has_steps}
    assert (reports[0].usage.calls, reports[1].usage.calls) == (6, 0)


def test_a_bad_key_on_a_worker_stops_the_run_and_names_it(fleet_of):
    task, fleet = fleet_of(SHOUT.replace("learner_lm(", "scripted_lm([dspy.lm15.AuthError('bad key')], "))
    with pytest.raises(ModelRefused, match=r"On the worker \d+@.*bad key"), fleet():
        kit.evaluate(task.graph, task.metric, task.test)


def test_what_the_workers_do_not_have_is_refused(fleet_of):
    task, fleet = fleet_of(SHOUT)
    with fleet():
        with pytest.raises(kit.KitError, match=r"has no row .*word999"):
            kit.evaluate(task.graph, task.metric, rows(1, 999))
        with pytest.raises(kit.KitError, match="The workers run the graph of"):
            kit.evaluate(two_steps(), task.metric, task.test)
        with pytest.raises(kit.KitError, match="`context` is not the one"):
            kit.evaluate(task.graph, task.metric, task.test, context={"user": "x"})
        with (
            pytest.raises(kit.KitError, match="lacks the caller's JSONAdapter"),
            dspy.context(adapter=dspy.JSONAdapter()),
        ):
            kit.evaluate(task.graph, task.metric, task.test)
        assert kit.evaluate(task.graph, lambda example, prediction: 0.25, task.test[:2]).score == 0.25


def test_a_state_that_cannot_travel_is_graded_on_the_worker_or_refused(fleet_of):
    task, fleet = fleet_of("""
import threading
ask = dspy.Predict("question -> answer")
graph = chain(("only", lambda state: {"answer": ask(**state).answer, "topic": threading.Lock()}))
task = kit.Task(graph=graph, metric=lambda e, p: p.topic.acquire(), train=rows(2), test=rows(1, 9), lm=learner_lm())
""")
    with fleet():
        assert kit.evaluate(task.graph, task.metric, task.test).score == 1
        with pytest.raises(kit.KitError, match=r"state key 'topic'.*Use race"):
            compiled(task, "bootstrap")


def test_a_pool_and_its_shortcut_reach_the_workers(fleet_of):
    task, fleet = fleet_of(POOL)
    program = pooled(task.graph)
    local = kit.evaluate(program, task.metric, task.test)
    with fleet():
        remote = kit.evaluate(program, task.metric, task.test)
    assert [bool(row.shortcuts) for row in remote.rows] == [True, True, False]
    assert remote.shortcuts == local.shortcuts and remote.usage.total == local.usage.total
