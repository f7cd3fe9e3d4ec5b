"""A subgraph with `checkpointer=True` runs under a namespace that has lost the task ids of the nodes above it."""

import dspy
from langgraph.checkpoint.memory import InMemorySaver

import kit
from tests.shapes import chain, mark, rows

THREAD = {"configurable": {"thread_id": "t"}}


def team(**options):
    def agent(role):
        predictor = dspy.Predict(dspy.Signature("question -> answer", f"Be the {role}."))
        return chain(
            ("model", lambda state: {"answer": predictor(question=state["question"]).answer}), checkpointer=True
        )

    return chain(("writer", agent("writer")), ("critic", agent("critic")), **options)


def tuned_marks(lm, graph):
    lm.prompts.clear()
    graph.invoke({"question": "q"}, THREAD)
    return [prompt.instructions for prompt in lm.prompts]


def test_two_of_them_with_the_same_nodes_are_tuned_apart(lm):
    program = mark(kit.GraphProgram(team()).discover(rows(3)))
    names = ["writer/model:question->answer", "critic/model:question->answer"]
    assert [name for name, _ in program.named_predictors()] == names
    program.save("p.json")
    assert tuned_marks(lm, kit.load("p.json", team(checkpointer=InMemorySaver())).graph) == ["tuned0", "tuned1"]


def test_a_tuned_graph_that_holds_them_works_as_a_subgraph(lm):
    tuned = mark(kit.GraphProgram(team()).discover(rows(3))).graph
    assert tuned_marks(lm, chain(("team", tuned), checkpointer=InMemorySaver())) == ["tuned0", "tuned1"]


def test_the_calls_of_each_reach_the_trace_in_order(lm):
    program = kit.GraphProgram(team()).discover(rows(3))
    with dspy.context(trace=[]):
        program(question="q")
        assert [predictor for predictor, _, _ in dspy.settings.trace] == program.predictors()
