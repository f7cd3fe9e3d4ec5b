"""What the UI is given to show. test_ui.py looks at it in a browser."""

import json

import dspy
import mlflow
from langgraph.graph import END, START, StateGraph
from matplotlib.figure import Figure

import kit
from kit import context, tracking
from kit.optimize.race.candidates import describe
from kit.optimize.race.history import Entry, History
from tests.shapes import State, chain, exact, rows
from tests.tracking import compiles


def assessed(trace):
    return {each.name: each.value for each in trace.info.assessments}


def failed_spans(trace):
    return [span for span in trace.data.spans if span.status.status_code == "ERROR"]


def test_a_wrong_row_has_its_label_its_graded_output_and_the_run_of_the_step_that_failed(traces):
    def grow(state):
        return {"topic": state.get("topic", "") + "x"}

    loop = StateGraph(State).add_node(grow).add_edge(START, "grow")
    loop.add_conditional_edges("grow", lambda state: END if len(state["topic"]) == 3 else "grow")
    graph = chain(("inner", loop.compile()), ("grow", lambda state: {"topic": "long " * 900, "answer": "no"}))
    report = kit.evaluate(graph, exact, rows(1), checks={"inner/grow": lambda _, step: step.update["topic"] == "x"})
    kit.evaluate(graph, exact, rows(1))
    kit.evaluate(graph, lambda example, prediction: True, rows(1))
    checked, unchecked, passed = traces()

    assert (checked.info.request_preview, checked.info.response_preview) == ("word0", "no")
    assert assessed(checked) == {"score": 0, "passed": False, "answer": "WORD0"}
    assert checked.search_assessments("answer")[0].expectation
    [span] = failed_spans(checked)
    assert span.outputs == {"topic": "xx"} and "first step whose check failed" in span.status.description
    assert checked.info.tags["failed_at"] == report.rows[0].failed_at == "inner/grow"
    [span] = failed_spans(unchecked)
    assert span.outputs["answer"] == "no" and unchecked.info.state == "OK"
    assert failed_spans(passed) == [] and assessed(passed)["passed"] is True


def test_odd_or_secret_labels_cost_no_trace_and_leak_nothing(traces):
    key = "sk-" + "a1B2" * 10
    labels = {"password": "hunter2hunter2", "a.b": float("nan"), "none": None, "long": "x" * 985 + f" {key}", "n": [0]}
    row = dspy.Example(question=f"{'y' * 985} {key}", **labels).with_inputs("question")
    kit.evaluate(chain(("say", lambda state: {"answer": "no"})), lambda example, prediction: 0, [row])
    [trace] = traces()
    assert assessed(trace)["n"] == [0] and trace.info.response_preview == "no"
    assert "hunter2" not in trace.to_json() and "sk-a1B2" not in trace.to_json()


def test_the_rows_of_a_stock_optimizer_have_their_candidate_and_score_and_no_thread(traces):
    run = compiles.compiled("stock", "random-search", train=rows(1), val=rows(1, 100), test=rows(1, 200)).run_id
    found = traces(run_id=run)
    assert not any("mlflow.trace.session" in trace.info.trace_metadata for trace in found)
    searched = [assessed(trace) for trace in found if trace.info.tags["phase"] == "search"]
    assert {(each["candidate"], each["score"], each["answer"]) for each in searched} >= {
        ("#1 no change", 0, "WORD100"),
        ("bootstrapping", 1, "WORD0"),
    }
    assert any(each["candidate"].endswith(" 1 demo") and each["passed"] for each in searched)


def test_a_failed_or_killed_compile_says_so(traces):
    summary = tracking.read_artifact(compiles.interrupted(ValueError("<b>no</b>")), "summary.md")
    assert summary.startswith("## Failed") and "`ValueError: <b>no</b>`" in summary
    seen = []
    read = compiles.Edit(lambda _: seen.append(tracking.read_artifact(context.current().tracking_run.id, "summary.md")))
    compiles.compiled("running", read, test=rows(3, 200))
    assert "still running, or its process was killed" in seen[0] and "**Before:** " in seen[0]


def test_compiling_again_adds_only_the_prompts_that_are_new(traces):
    for text in ("SHOUT", "SHOUT", "SHOUT twice"):
        result = compiles.compiled(
            "again", compiles.Edit(lambda p, text=text: compiles.instruct(p, text)), test=rows(3, 200)
        )
    versions = mlflow.MlflowClient().search_prompt_versions("again-first-question-topic")
    assert [each.template[:11] for each in versions] == ["SHOUT twice", "SHOUT", "Given the f"]
    for report, version in ((result.before, "1"), (result.after, "3")):
        linked = json.loads(mlflow.get_run(report.run_id).data.tags["mlflow.linkedPrompts"])
        assert {str(each["version"]) for each in linked} == {version}


def test_the_pictures_name_every_candidate_even_where_they_tie():
    names = ["uncompiled", *(f"#{number} ${number} demos$ from labels" for number in range(1, 30))]
    history = History(Entry(name, 6, 1, 0.9, 100, None, None if "#7" in name else 1, ()) for name in names)
    wanted = [f"Winner: {name}" if "#7" in name else name for name in names]
    for draw, labels in (
        (history.draw_race, lambda figure: figure.axes[0].get_yticklabels()),
        (history.draw_costs, lambda figure: figure.legends[0].get_texts()),
    ):
        draw(figure := Figure(layout="constrained"))
        figure.draw_without_rendering()
        assert [label.get_text() for label in labels(figure)] == wanted
        boxes = [label.get_window_extent() for label in labels(figure)]
        assert all(box.count_overlaps(boxes) == 1 and figure.bbox.contains(*box.min) for box in boxes)
    [shared] = figure.axes[0].texts
    assert shared.get_text().replace(",", " ").split() == [name.split()[0] for name in names]


def test_a_candidate_is_named_by_what_it_does_where():
    assert describe({"a:x->y": "4 demos", "b:y->z": "4 demos"}) == "4 demos"
    assert describe({"a:x->y": "4 demos", "b:y->z": "4 demos"}, "b:y->z") == "b: 4 demos; a: 4 demos"
    assert describe({"a:x": "4 demos", "a:y": "no change", "b:z": "4 demos"}) == "a:y: no change; elsewhere: 4 demos"
