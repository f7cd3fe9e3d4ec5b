"""MLflow's scorers, judges and evaluation data sets."""

import json
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from mlflow.entities import Feedback
from mlflow.genai import datasets, make_judge, scorer, scorers

import kit
from kit.testing.server import ModelServer
from tests.evaluation.test_conversations import agent, copies_demos, one_node
from tests.evaluation.test_traces import SHOUT, Question, trace_row

ROWS = kit.examples([{"question": "a", "answer": "A"}, {"question": "b", "answer": "no"}], inputs="question")


@scorer
def equal(inputs, outputs, expectations):
    assert list(inputs) == ["question"]
    return Feedback(value="yes" if outputs["answer"] == expectations["answer"] else "no", rationale="Compared.")


@scorer
def several(outputs):
    return [Feedback(name="short", value=True), Feedback(name="is_a", value=outputs["answer"] == "A")]


@scorer
def stars(outputs):
    return 5 if outputs == "A" else 1


def scores(metric, graph=SHOUT, rows=ROWS, **options):
    return [row.score for row in kit.evaluate(graph, metric, rows, **options).rows]


def test_a_scorer_is_a_metric_alone_in_a_list_or_among_graders():
    report = kit.evaluate(SHOUT, [equal, several], ROWS)
    assert report.rows[1].parts == {"equal": 0, "several": 0.5, "several.short": 1, "several.is_a": 0}
    assert report.rows[1].feedback == "equal: Compared."
    assert scores(equal) == scores(kit.graders.all_of(ours=kit.graders.f1(), theirs=equal)) == [1, 0]
    assert scores(kit.graders.scorer(stars, "answer", scores=lambda value: (value - 1) / 4)) == [1, 0]


@pytest.mark.parametrize(
    ("value", "message"),
    [(5, "no score from 0 to 1"), (None, "gave no value"), (Feedback(error="It broke."), "It broke")],
)
def test_a_scorer_that_gives_no_score_stops_the_run(value, message):
    with pytest.raises(kit.KitError, match=message):
        scores(scorer(lambda outputs: value))


def test_a_scorer_that_needs_no_label_grades_a_thumbs_down():
    rows = [trace_row("a", answer="A"), trace_row("b", thumb="down")]
    assert (scores(several, rows=rows), scores(equal, rows=rows)) == ([1, 0.5], [1])


def test_a_scorer_reads_tools_and_retrieved_documents_from_a_trace_with_tracking_off():
    class Shelf(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document(f"About {query}")]

    @scorer
    def grounded(trace):
        return trace.search_spans("RETRIEVER")[0].outputs[0]["page_content"] == trace.data.spans[0].outputs["answer"]

    graph = one_node(Question, lambda state: {"answer": Shelf().invoke(state.question)[0].page_content})
    assert scores(grounded, graph) == [1, 1]

    @scorer
    def priced(trace):
        return [(s.name, s.inputs, s.outputs) for s in trace.search_spans("TOOL")] == [
            ("price", {"item": "mug"}, "3 euros")
        ]

    rows = kit.examples([{"text": "The mug"}, {"text": "Hi"}], inputs="text")
    assert scores(priced, agent(), rows, real_tools=["price"]) == [1, 0]


@pytest.mark.parametrize("optimizer", ["race", "bootstrap"])
def test_a_compile_with_a_scorer(optimizer):
    @scorer
    def costs(outputs, trace):
        return outputs["messages"][-1]["content"] == f"It costs {trace.search_spans('TOOL')[0].outputs}."

    train, val, test = (
        kit.examples([{"text": f"The {item}"} for item in items.split()], inputs="text")
        for items in ("mug rug lamp tent", "clock scarf", "kettle")
    )
    result = kit.compile(
        agent(copies_demos), costs, train=train, val=val, test=test, real_tools=["price"], optimizer=optimizer
    )
    assert (result.before.score, result.after.score) == (0, 1)


def test_an_evaluation_data_set_is_read_with_its_own_inputs():
    kit.track()
    records = [
        {"inputs": {"question": "a"}, "expectations": {"expected_response": "A"}, "tags": {"kind": "easy"}},
        {"inputs": {"question": "b"}, "expectations": {"expected_response": "no"}, "tags": {"kind": "hard"}},
    ]
    stored = datasets.create_dataset("cases").merge_records(records)
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, records)))
    for source in (datasets.get_dataset(dataset_id=stored.dataset_id), records, "cases.jsonl"):
        rows = sorted(kit.examples(source), key=lambda row: row.question)
        assert dict(rows[1]) == {"question": "b", "kind": "hard", "expected_response": "no"}
        assert list(rows[1].inputs()) == ["question"]
    assert scores(kit.graders.exact_match("answer", "expected_response"), rows=rows) == [1, 0]
    assert kit.examples(records, inputs="inputs")[0]["inputs"] == {"question": "a"}
    with pytest.raises(kit.KitError, match="Say which columns"):
        kit.examples([{"question": "a"}])


@pytest.fixture
def judge_server(monkeypatch):
    """MLflow's judges call OpenAI's protocol themselves, here on loopback."""
    verdict = {"result": "yes", "rationale": "It holds."}
    with ModelServer(lambda prompt: json.dumps(verdict)) as server:
        for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
        yield server


def test_mlflows_judges_read_the_reply_and_the_label(judge_server):
    model, rows = "openai:/scripted", kit.examples([{"text": "The mug", "answer": "Three euros"}], inputs="text")
    own = make_judge("own", "Does {{ outputs }} say {{ expectations }}?", model=model, feedback_value_type=str)
    report = kit.evaluate(agent(), [scorers.Correctness(model=model), own], rows, real_tools=["price"])
    assert report.score == 1 and "It holds." in report.rows[0].feedback and len(judge_server.prompts) == 2
    for prompt in judge_server.prompts:
        assert "It costs 3 euros." in prompt.text and "Three euros" in prompt.text and "tool_call" not in prompt.text
    judge_server.fail(401, times=None)
    with pytest.raises(kit.KitError, match="own raised"):
        kit.evaluate(agent(), own, rows, real_tools=["price"])


def test_a_judge_of_sessions_reads_the_whole_conversation(judge_server):
    rows = kit.examples([{"turns": ["How much?", "The lamp"]}], inputs="turns")
    judge = scorers.ConversationalToolCallEfficiency(model="openai:/scripted")
    assert scores(judge, agent(), rows, user="turns", real_tools=["price"]) == [1]
    text = judge_server.prompts[0].text
    places = [text.index(part) for part in ("How much?", "Which item?", "The lamp", "4 euros", "It costs")]
    assert places == sorted(places)
