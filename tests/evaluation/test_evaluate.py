import _thread
import json
import socket
import threading
from contextlib import suppress
from pathlib import Path

import dspy
import pytest
from dspy import lm15
from langchain_openai import ChatOpenAI

import kit
from kit.testing import scripted_chat_model, scripted_lm
from kit.testing.gate import assert_no_worse, assert_score
from tests.shapes import chain, exact, learner, learner_lm, rows, two_steps

QA = dspy.Predict("question -> answer")


def shouting(failing=()):
    return chain(("n", lambda state: {"answer": "" if state["question"] in failing else state["question"].upper()}))


def test_a_report_counts_rows_and_usage_by_model_and_node():
    chat = scripted_chat_model("fine", name="chatty", price=(1, 1))
    graph = chain(("a", kit.node(QA)), ("b", lambda state: {"topic": chat.invoke("hi").text}))
    with dspy.context(lm=learner_lm(name="small", price=(1, 2))):
        report = kit.evaluate(graph, exact, rows(9))
    assert (report.score, report.errors, report.complete) == (pytest.approx(1 / 3), 0, True)
    assert report.interval[0] < 1 / 3 < report.interval[1]
    assert {node: usage.calls for node, usage in report.usage.by_node.items()} == {"a": 9, "b": 9}
    assert len(report.usage.by_model) == 2 and report.usage.dollars > 0
    assert report.latency["p50"] <= report.latency["p95"]
    assert json.loads(json.dumps(report.to_dict()))["rows"] == 9


def test_a_plain_module_and_a_graph_with_no_predictor_are_scored(lm):
    assert kit.evaluate(QA, exact, rows(3)).score == pytest.approx(1 / 3)
    assert kit.evaluate(shouting(), exact, rows(3)).score == 1


def test_crashes_and_unparseable_replies_are_failures_listed_by_cause():
    def reply(prompt):
        return "gibberish" if prompt.inputs["question"] == "word1" else {"answer": prompt.inputs["question"].upper()}

    graph = chain(("a", kit.node(QA)), ("b", lambda state: {"topic": 1 / (int(state["question"][4:]) % 2)}))
    with dspy.context(lm=scripted_lm(reply)):
        report = kit.evaluate(graph, exact, rows(30))
    assert (report.errors, report.complete, report.score) == (16, True, pytest.approx(14 / 30))
    assert {cause.split(":")[0]: count for cause, count in report.causes.items()} == {
        "ZeroDivisionError": 15,
        "AdapterParseError": 1,
    }
    assert report.failed_steps == {"b": 15, "a": 1}


def swallowing(state):
    with suppress(Exception):
        return {"answer": QA(question=state["question"]).answer}
    return {"answer": "sorry"}


@pytest.mark.parametrize("node", [kit.node(QA), swallowing])
def test_an_outage_is_retried_and_never_a_wrong_answer(node, quick_retries):
    replies = [lm15.RateLimitError("slow down"), lm15.ServerError("oops"), {"answer": "WORD0"}]
    with dspy.context(lm=scripted_lm(replies)):
        assert kit.evaluate(chain(("n", node)), exact, rows(1)).score == 1

    def down_for_one(prompt):
        if prompt.inputs["question"] == "word1":
            raise lm15.ServerError("down")
        return {"answer": prompt.inputs["question"].upper()}

    with dspy.context(lm=scripted_lm(down_for_one)):
        report = kit.evaluate(chain(("n", node)), exact, rows(5))
    assert (report.score, len(report.rows), report.errors, report.complete) == (1, 4, 0, False)
    assert "INCOMPLETE" in str(report) and "down" in str(report)


def test_a_lasting_outage_ends_the_run_early(quick_retries):
    with dspy.context(lm=(model := scripted_lm([lm15.ServerError("down")]))):
        report = kit.evaluate(two_steps(), exact, rows(200), workers=2)
    assert report.score is None and not report.complete and len(model.prompts) < 40


def test_a_bad_key_or_a_broken_metric_stops_within_the_first_rows(lm):
    with (
        dspy.context(lm=(model := scripted_lm([lm15.AuthError("bad key")]))),
        pytest.raises(kit.KitError, match="bad key"),
    ):
        kit.evaluate(chain(swallowing), exact, rows(200), workers=2)
    assert len(model.prompts) < 20
    with pytest.raises(kit.KitError, match="'answr'"):
        kit.evaluate(two_steps(), lambda example, prediction: prediction.answr, rows(200), workers=2)
    assert len(lm.prompts) < 40


def test_a_field_that_a_branch_left_unset_scores_zero():
    report = kit.evaluate(chain(("n", lambda state: {})), exact, rows(2))
    assert report.score == 0 and "did not set 'answer'" in report.rows[0].feedback


def test_a_budget_gives_a_partial_report_and_a_rerun_pays_for_the_rest():
    with dspy.context(lm=(model := learner_lm(cache=True))):
        partial = kit.evaluate(chain(swallowing), exact, rows(20), budget=kit.Budget(calls=7))
        assert (len(partial.rows), partial.usage.calls, partial.complete, len(model.prompts)) == (7, 7, False, 7)
        rest = kit.evaluate(chain(swallowing), exact, rows(20), budget=kit.Budget(calls=13))
    assert (rest.complete, rest.usage.calls, rest.usage.replayed.calls) == (True, 13, 7)


def test_ctrl_c_gives_a_partial_report_and_stops_spending():
    def reply(prompt):
        if prompt.inputs.get("question") == "word5":
            _thread.interrupt_main()
        return learner(prompt)

    threads = threading.active_count()
    with dspy.context(lm=(model := scripted_lm(reply, delay=0.01))):
        report = kit.evaluate(two_steps(), exact, rows(100), workers=1)
    assert 4 <= len(report.rows) < 10 and "Interrupted" in str(report)
    assert len(model.prompts) < 20 and threading.active_count() <= threads + 1


def test_trials_are_fresh_samples_and_a_row_is_the_unit():
    replies = [
        {"answer": "WORD0"},
        {"answer": "no"},
        {"answer": "no"},
        {"answer": "WORD1"},
        {"answer": "WORD1"},
        {"answer": "WORD1"},
    ]
    with dspy.context(lm=scripted_lm(replies, cache=True)):
        report = kit.evaluate(QA, exact, rows(2), trials=3, workers=1)
    assert report.usage.calls == 6 and [row.score for row in report.rows] == [pytest.approx(1 / 3), 1]
    assert (report.pass_at_k.score, report.pass_all_k.score) == (1, 0.5)
    assert report.pass_at_k.interval[0] < 0.3


def test_failed_rows_go_to_their_first_wrong_step_and_into_a_data_file(lm):
    checks = {
        "first": lambda example, step: step.update["topic"] != "word1",
        "second": lambda example, step: step.update["answer"].isupper(),
    }
    report = kit.evaluate(two_steps(), exact, rows(6), checks=checks)
    assert report.failed_steps == {"first": 1, "second": 3}
    assert (report.append_regressions("hard.csv"), report.append_regressions("hard.csv")) == (4, 0)
    assert [row.question for row in kit.examples("hard.csv", inputs="question")] == ["word1", "word2", "word4", "word5"]
    with pytest.raises(kit.KitError, match=r"'frist'.*first, second"):
        kit.evaluate(two_steps(), exact, rows(1), checks={"frist": bool})


def test_rows_and_passing_chats_export(lm):
    report = kit.evaluate(two_steps(), exact, rows(6), keep_calls=True)
    report.export("rows.jsonl")
    assert json.loads(Path("rows.jsonl").read_text().splitlines()[3])["output.answer"] == "WORD3"
    assert report.export_chats("chats.jsonl") == 4
    last = json.loads(Path("chats.jsonl").read_text().splitlines()[-1])["messages"]
    assert last[:-1] in [prompt.messages for prompt in lm.prompts] and "WORD3" in last[-1]["content"]


def test_compare_pairs_rows_by_content():
    before = kit.evaluate(shouting([f"word{n}" for n in range(12)]), exact, rows(20))
    after = kit.evaluate(shouting(["word19"]), exact, rows(20)[::-1])
    comparison = kit.compare(before, after)
    assert (comparison.verdict, comparison.difference) == ("better", pytest.approx(0.55))
    assert kit.compare(after, before).verdict == "worse"
    assert kit.compare(after, kit.evaluate(shouting(), exact, rows(20))).verdict == "unclear"
    with pytest.raises(kit.KitError, match="different rows"):
        kit.compare(before, kit.evaluate(shouting(), exact, rows(20, 10)))


def test_the_pytest_gate_prints_the_rows_that_changed():
    good = kit.evaluate(shouting(), exact, rows(20))
    good.save("baseline.json")
    assert_score(good, 1.0), assert_no_worse(good, "baseline.json")
    bad = kit.evaluate(shouting([f"word{n}" for n in range(10)]), exact, rows(20))
    with pytest.raises(AssertionError, match=r"(?s)below 90.0%.*word9"):
        assert_score(bad, 0.9)
    with pytest.raises(AssertionError, match=r"(?s)row 7: 1.00 -> 0.00.*before: answer='WORD7'"):
        assert_no_worse(bad, "baseline.json")
    slightly = kit.evaluate(shouting(["word3"]), exact, rows(20))
    with pytest.raises(AssertionError, match=r"(?s)unclear: -5.0 points.*row 3"):
        assert_no_worse(slightly, "baseline.json")
    assert_no_worse(slightly, "baseline.json", tolerance=0.05)
    assert_no_worse(slightly, "baseline.json", tolerance=None)
    with pytest.raises(AssertionError, match="worse: -50"):
        assert_no_worse(bad, "baseline.json", tolerance=0.9)
    with pytest.raises(kit.KitError, match="For 3 points"):
        assert_no_worse(bad, "baseline.json", tolerance=3)


def test_a_misspelt_field_is_refused_or_named(lm):
    typo = {"right": kit.graders.all_of(exact=kit.graders.exact_match("anwser", "answer"))}
    with pytest.raises(kit.KitError, match="reads 'anwser', but the graph's state has: question, topic, answer"):
        kit.evaluate(two_steps(), typo, rows(2))
    with pytest.raises(kit.KitError, match="reads 'anwser'"):
        kit.compile(two_steps(), typo, train=rows(4))
    assert lm.prompts == []
    report = kit.evaluate(dspy.Predict("question -> answer"), typo, rows(2))
    assert report.notes == ["No run set 'anwser', which the metric reads. They set: answer."]


def test_an_address_where_nothing_listens_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("kit.models.retries.BACKOFF_SECONDS", (600,))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        chat = ChatOpenAI(model="mistyped", base_url=address, api_key="none", max_retries=0)
        for model in (kit.lm("mistyped", base_url=address, num_retries=0), kit.lm(chat, num_retries=0)):
            with dspy.context(lm=model):
                report = kit.evaluate(two_steps(), exact, rows(2))
            assert (report.rows, str(report.stopped).partition(":")[0]) == ([], "The model cannot be reached")
