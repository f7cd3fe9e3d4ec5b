import asyncio
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

import kit
from kit.private.langgraph.graphs import needs_event_loop
from kit.testing import scripted_lm
from tests.bridge.holders import GLOBAL, HOLDERS, QA, TIES, ask, in_a_global
from tests.shapes import chain, mark, rows, two_steps


def sent_by(lm, run):
    lm.prompts.clear()
    run()
    assert lm.prompts
    return [prompt.text for prompt in lm.prompts]


@pytest.mark.parametrize("build", HOLDERS)
def test_tuned_prompts_reach_the_model_and_the_original_keeps_its_own(build, lm):
    graph = build()
    program = mark(kit.GraphProgram(graph).discover(rows(3)))
    assert len(program.predictors()) == 1
    program.save("p.json")
    loaded = kit.load("p.json", build())
    state = {"question": "q"}
    runs = [lambda: program(**state), lambda: loaded(**state), lambda: asyncio.run(program.acall(**state))]
    runs += [lambda: asyncio.run(loaded.graph.ainvoke(state))]
    if not needs_event_loop(graph):
        runs += [lambda: program.graph.invoke(state), lambda: list(loaded.graph.stream(state, stream_mode="custom"))]
    for run in runs:
        assert all("tuned0" in text and "demo0" in text for text in sent_by(lm, run))
    assert not any(
        "tuned0" in text or "demo0" in text for text in sent_by(lm, lambda: asyncio.run(graph.ainvoke(state)))
    )


@pytest.mark.parametrize("build", TIES)
def test_equal_signatures_in_one_node_stay_distinct(build, lm):
    program = mark(kit.GraphProgram(build()).discover(rows(2)))
    program.save("p.json")
    tuned = kit.load("p.json", build()).graph
    for run in (lambda: program(question="q"), lambda: asyncio.run(tuned.ainvoke({"question": "q"}))):
        first, second = sent_by(lm, run)
        assert "tuned0" in first and "demo0" in first and "tuned1" in second and "demo1" in second


def test_instructions_built_for_each_row_are_kept_and_get_demos(lm):
    graph = chain(("n", lambda state: ask(dspy.Predict(dspy.Signature(QA, f"Mind {state['question']}.")), state)))
    program = mark(kit.GraphProgram(graph).discover(rows(3)))
    assert len(program.predictors()) == 1
    program.save("p.json")
    [text] = sent_by(lm, lambda: kit.load("p.json", graph).graph.invoke({"question": "the gap"}))
    assert "Mind the gap." in text and "demo0" in text and "tuned0" not in text


def test_demos_chosen_for_each_row_follow_the_tuned_ones(lm):
    def answer(state):
        return {"answer": GLOBAL(question="q", demos=[{"question": state["question"], "answer": "near"}]).answer}

    mark(kit.GraphProgram(chain(answer)).discover(rows(2))).graph.invoke({"question": "mine"})
    assert [demo["question"] for demo in lm.prompts[-1].demos] == ["demo0", "mine"]


def test_a_predictor_keeps_its_own_model_through_a_compile(lm):
    own = scripted_lm({"answer": "mine"})
    predictor = dspy.Predict(QA)
    predictor.lm = own
    program = kit.GraphProgram(chain(("n", kit.node(predictor)))).discover(rows(1))
    tuned = dspy.LabeledFewShot(k=1).compile(program, trainset=rows(1))
    assert tuned(question="q").answer == "mine" and own.prompts[-1].demos and not lm.prompts


def test_candidates_and_the_original_run_side_by_side(lm):
    graph = two_steps()
    program = kit.GraphProgram(graph).discover(rows(1))
    runs = {"original": graph.invoke}
    for name in ("red", "blue"):
        candidate = program.deepcopy()
        for predictor in candidate.predictors():
            predictor.signature = predictor.signature.with_instructions(f"I am {name}.")
        runs[name] = candidate.graph.invoke if name == "red" else lambda state, c=candidate: c(**state)
    lm.prompts.clear()
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(lambda name: runs[name]({"question": name}), list(runs) * 15))
    assert len(lm.prompts) == 90
    for prompt in lm.prompts:
        [name] = prompt.inputs.values()
        assert "I am" not in prompt.instructions if name == "original" else f"I am {name}." in prompt.instructions


def test_a_tuned_graph_works_as_a_subgraph_and_leaves_its_reader_alone(lm):
    tuned = mark(kit.GraphProgram(in_a_global()).discover(rows(1))).graph
    parent = chain(("child", tuned), ("n", lambda state: ask(GLOBAL, state)))
    inner, outer = sent_by(lm, lambda: parent.invoke({"question": "q"}))
    assert "tuned0" in inner and "tuned0" not in outer
    texts = sent_by(lm, lambda: [GLOBAL(question="reader") for _ in tuned.stream({"question": "q"})])
    assert ["tuned0" in text for text in texts] == [True, False]
    assert "tuned0" in sent_by(lm, lambda: tuned.with_config(tags=["a"]).batch([{"question": "q"}]))[0]
    assert "tuned0" in sent_by(lm, lambda: kit.GraphProgram(parent).discover(rows(1))(question="q"))[-2]


def test_no_predictors_is_an_error(lm):
    with pytest.raises(kit.KitError, match="No call sites were found in 2 rows"):
        kit.GraphProgram(chain(("n", lambda state: {}))).discover(rows(2))
    with pytest.raises(kit.KitError, match=r"discover\(examples\)"):
        dspy.LabeledFewShot().compile(kit.GraphProgram(two_steps()), trainset=rows(2))
    with pytest.raises(kit.KitError, match="2 of them failed, the first with ZeroDivisionError"):
        kit.GraphProgram(chain(("n", lambda state: 1 / 0))).discover(rows(2))


def test_a_raw_thread_is_named(lm):
    def threaded(state):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ask, GLOBAL, state).result()

    with pytest.raises(kit.KitError, match="question->answer ran in a raw thread"):
        kit.GraphProgram(chain(threaded)).discover(rows(1))
    graph = chain(("pick", kit.node(dspy.Predict("question -> topic"))), threaded)
    assert "question->answer ran in a raw thread" in str(
        kit.compile(graph, lambda e, p: True, train=rows(4), optimizer="labeled")
    )


def test_a_late_predictor_is_named_and_keeps_its_own_prompt(lm, caplog):
    common, rare = dspy.Predict(QA), dspy.Predict(QA)
    graph = chain(("n", lambda state: ask(rare if state["question"] == "rare" else common, state)))
    program = mark(kit.GraphProgram(graph).discover(rows(2)))
    assert "tuned0" not in sent_by(lm, lambda: program(question="rare"))[0]
    assert "n:question->answer@rare appeared after discovery" in caplog.text
    assert len(program.discover([]).predictors()) == 2
    assert "tuned0" in sent_by(lm, lambda: program(question="q"))[0]


def test_refine_still_hints_a_predictor_whose_instructions_are_tuned():
    def reply(prompt):
        return {"answer": prompt.inputs.get("hint_", "no hint"), "discussion": "", "advice": {"self": "Try harder."}}

    def reward(inputs, prediction):
        return float(prediction.answer != "no hint")

    graph = chain(("respond", kit.node(dspy.Refine(dspy.Predict("question -> answer"), 2, reward, threshold=1))))
    with dspy.context(lm=scripted_lm(reply), adapter=dspy.JSONAdapter()):
        tuned = mark(kit.GraphProgram(graph).discover(rows(1))).graph
        assert graph.invoke({"question": "?"})["answer"] == tuned.invoke({"question": "?"})["answer"] == "Try harder."


def test_a_tuned_graph_sends_the_same_prompts_each_time_and_still_notices_an_edit(lm):
    shared = dspy.Signature(QA)
    tied, lone = [dspy.Predict(shared), dspy.Predict(shared)], dspy.Predict(QA)
    graph = chain(("tie", lambda state: ask(tied[0], state) | ask(tied[1], state)), ("n", lambda s: ask(lone, s)))
    tuned = mark(kit.GraphProgram(graph).discover(rows(2))).graph
    for _ in range(2):
        sent_by(lm, lambda: tuned.invoke({"question": "q"}))
        assert [prompt.instructions for prompt in lm.prompts] == ["tuned0", "tuned1", "tuned2"]
    lone.signature.instructions = "Edited in place."
    sent_by(lm, lambda: tuned.invoke({"question": "q"}))
    assert [prompt.instructions for prompt in lm.prompts] == ["tuned0", "tuned1", "Edited in place."]
