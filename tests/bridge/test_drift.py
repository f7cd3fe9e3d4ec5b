"""A graph that was edited after its tuning: serving goes on, and an evaluation stops."""

from typing import Literal

import dspy
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware

import kit
from kit import context
from kit.testing import scripted_chat_model, scripted_lm
from tests.shapes import chain, mark, rows


def graph_of(signature, name="n", effects=None):
    predictor = dspy.Predict(signature)
    refund = ("refund", lambda state: (effects if effects is not None else []).append("refund"))
    return chain(refund, (name, lambda state: {"answer": str(predictor(question=state["question"]).values()[0])}))


@pytest.fixture
def saved(lm):
    mark(kit.GraphProgram(graph_of("question -> answer")).discover(rows(1))).save("p.json")
    return "p.json"


@pytest.fixture
def marks(monkeypatch):
    monkeypatch.setattr(context, "trace_markers", [(tags := []).append])
    return tags


EDITS = [
    ("question -> reply", "n:question->reply is not in the program.*n:question->answer", False, []),
    ("question -> answer: Literal['q']", "answer of n:question->answer was str and is now Literal", True, []),
    ("question -> answer: Literal['q', 'demo0']", "was str and is now Literal", True, ["demo0"]),
    (dspy.Signature("question -> answer", "Be brief."), "instructions of n:question->answer", False, ["demo0"]),
]


@pytest.mark.parametrize(("signature", "message", "instructed", "demos"), EDITS)
def test_an_edit_is_served_as_edited_with_the_tuning_that_still_fits(
    saved, lm, caplog, marks, signature, message, instructed, demos
):
    effects = []
    tuned = kit.load(saved, graph_of(signature, effects=effects)).graph
    assert [tuned.invoke({"question": "q"})["answer"] for _ in range(2)] == ["q", "q"] and len(effects) == 2
    sent = lm.prompts[-1]
    assert ("tuned0" in sent.instructions) == instructed and [demo["question"] for demo in sent.demos] == demos
    assert instructed or dspy.ensure_signature(signature).instructions in sent.instructions
    assert len(caplog.records) == 1 and [list(tags) for tags in marks] == [["kit.drift"]] * 2


@pytest.mark.parametrize(("signature", "message"), [edit[:2] for edit in EDITS])
def test_an_evaluation_names_the_edit_before_anything_is_sent(saved, lm, signature, message):
    program = kit.load(saved, graph_of(signature))
    lm.prompts.clear()
    for subject in (program, program.graph, chain(("inner", program.graph))):
        with pytest.raises(kit.KitError, match=message):
            kit.evaluate(subject, min, rows(2))
    assert not lm.prompts


def test_a_tuned_node_that_is_gone_is_refused_on_loading(saved):
    with pytest.raises(kit.KitError, match="tunes the node 'n', but the graph's nodes are: refund, m"):
        kit.load(saved, graph_of("question -> answer", "m"))


def test_what_was_not_tuned_may_change_freely(lm, caplog):
    def build(*middleware, first="first"):
        helper = create_agent(scripted_chat_model("Hello."), middleware=list(middleware))
        ask = ("n", kit.node(dspy.Predict("question -> answer")))
        return chain(
            (first, lambda state: {}), ("helper", lambda state: helper.invoke({"messages": ["Hi"]}) and {}), ask
        )

    program = kit.GraphProgram(build()).discover(rows(1))
    dict(program.named_predictors())["n:question->answer"].demos = [dspy.Example(question="a", answer="A")]
    program.save("p.json")
    loaded = kit.load("p.json", build(ModelCallLimitMiddleware(run_limit=3), first="renamed"))
    assert loaded.graph.invoke({"question": "q"})["answer"] == loaded(question="q").answer == "Q" and not caplog.text


def test_demos_that_the_author_adds_later_are_sent_where_none_were_tuned(lm):
    predictor = dspy.Predict("question -> answer")
    graph = chain(("n", kit.node(predictor)))
    predictor.demos = [dspy.Example(question="old", answer="old")]
    kit.GraphProgram(graph).discover(rows(1)).save("p.json")
    predictor.demos = [dspy.Example(question="new", answer="new")]
    kit.load("p.json", graph).graph.invoke({"question": "q"})
    assert lm.prompts[-1].demos == [{"question": "new", "answer": "new"}]


def test_a_prompt_that_its_demos_make_too_long_is_sent_without_them(saved, marks, caplog):
    def short_window(prompt):
        if len(prompt.inputs["question"]) + 10 * len(prompt.demos) > 20:
            raise dspy.ContextWindowExceededError()
        return {"answer": f"{len(prompt.demos)} demos"}

    program = kit.load(saved, graph_of("question -> answer"))
    with dspy.context(lm=scripted_lm(short_window)):
        served = [program.graph.invoke({"question": "q" * size})["answer"] for size in (5, 15)]
        assert served == [program(question="q" * size).answer for size in (5, 15)] == ["1 demos", "0 demos"]
        with pytest.raises(dspy.ContextWindowExceededError):
            program.graph.invoke({"question": "q" * 25})
    assert "kit.without_demos" in marks[0] and "without them" in caplog.text


def test_choices_that_gain_a_label_keep_their_demos(lm):
    def classifier(*labels):
        return graph_of(dspy.Signature("question -> answer").with_updated_fields("answer", type_=Literal[labels]))

    program = kit.GraphProgram(classifier("q", "old")).discover([dspy.Example(question="q").with_inputs("question")])
    program.predictors()[0].demos = [dspy.Example(question=label, answer=label) for label in ("q", "old")]
    program.save("p.json")
    kit.load("p.json", classifier("q", "new")).graph.invoke({"question": "q"})
    assert lm.prompts[-1].demos == [{"question": "q", "answer": "q"}]
