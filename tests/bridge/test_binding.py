import asyncio
import functools
import operator
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, TypedDict

import dspy
import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel

import kit
from kit.testing import scripted_lm
from tests.shapes import State, chain, mark, rows, two_steps

QA = "question -> answer"
GLOBAL = dspy.Predict(QA)


def ask(predictor, state):
    return {"answer": predictor(question=state["question"]).answer}


def in_a_global():
    return chain(("n", lambda state: ask(GLOBAL, state)))


def in_a_closure():
    predictor = dspy.ChainOfThought(QA)
    return chain(("n", lambda state: ask(predictor, state)))


def beside_a_connection():
    class Agent:
        def __init__(self):
            self.db, self.lock, self.qa = sqlite3.connect(":memory:"), threading.Lock(), dspy.Predict(QA)

        def answer(self, state):
            return ask(self.qa, state)

    return chain(Agent().answer)


def in_nested_containers():
    registry = {"en": [(dspy.Predict(QA),)]}
    return chain(("n", lambda state: ask(registry["en"][0][0], state)))


def in_the_run_config():
    def answer(state, config):
        return ask(config["configurable"]["qa"], state)

    return chain(answer).with_config(configurable={"qa": dspy.Predict(QA)})


def built_on_each_call():
    return chain(("n", lambda state: ask(dspy.Predict(QA), state)))


def built_lazily():
    get = functools.cache(lambda: dspy.Predict(QA))
    return chain(("n", lambda state: ask(get(), state)))


def already_compiled():
    module = dspy.BootstrapFewShot(max_labeled_demos=0).compile(dspy.ChainOfThought(QA), trainset=rows(1, 50))
    return chain(("n", lambda state: ask(module, state)))


def inside_best_of_n():
    module = dspy.BestOfN(dspy.Predict(QA), N=2, reward_fn=lambda inputs, prediction: 0.0, threshold=1)
    return chain(("n", lambda state: ask(module, state)))


def under_its_own_adapter():
    def answer(state):
        with dspy.context(adapter=dspy.JSONAdapter()):
            return ask(GLOBAL, state)

    return chain(answer)


def in_an_async_node():
    async def answer(state):
        return {"answer": (await GLOBAL.acall(question=state["question"])).answer}

    return chain(answer)


def in_a_router():
    builder = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n")
    return builder.add_conditional_edges("n", lambda state: ask(GLOBAL, state) and END).compile()


def in_an_async_router_at_the_start():
    async def route(state):
        await GLOBAL.acall(question=state["question"])
        return "n"

    return StateGraph(State).add_node("n", lambda state: {}).add_conditional_edges(START, route).compile()


def in_a_subgraph():
    return chain(("outer", chain(("middle", in_a_closure()))))


def in_a_subgraph_called_twice():
    inner = in_a_closure()
    return chain(("outer", lambda state: inner.invoke(state) and inner.invoke(state)))


def in_a_fan_out():
    class Fan(TypedDict):
        question: str
        answers: Annotated[list, operator.add]

    builder = StateGraph(Fan).add_node("n", lambda state: {"answers": [ask(GLOBAL, state)]})
    return builder.add_conditional_edges(START, lambda state: [Send("n", state)] * 3).compile()


def in_a_batch():
    return chain(("n", lambda state: {"answer": GLOBAL.batch([{"question": "a"}, {"question": "b"}])[0].answer}))


def with_pydantic_state():
    class Model(BaseModel):
        question: str
        answer: str = ""

    return chain(("n", kit.node(dspy.Predict(QA))), state=Model)


def with_dataclass_state():
    @dataclass
    class Data:
        question: str
        answer: str = ""

    return chain(("n", kit.node(dspy.Predict(QA))), state=Data)


def in_the_functional_api():
    step = task(lambda state: ask(GLOBAL, state), name="step")

    @entrypoint()
    def workflow(state):
        return step(state).result()

    return workflow


HOLDERS = [
    *(in_a_global, in_a_closure, beside_a_connection, in_nested_containers, in_the_run_config, built_on_each_call),
    *(built_lazily, already_compiled, inside_best_of_n, under_its_own_adapter, in_an_async_node, in_a_router),
    *(in_an_async_router_at_the_start, in_a_subgraph, in_a_subgraph_called_twice, in_a_fan_out, in_a_batch),
    *(with_pydantic_state, with_dataclass_state, in_the_functional_api),
]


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
    if not program.is_async:
        runs += [lambda: program.graph.invoke(state), lambda: list(loaded.graph.stream(state, stream_mode="custom"))]
    for run in runs:
        assert all("tuned0" in text and "demo0" in text for text in sent_by(lm, run))
    assert not any(
        "tuned0" in text or "demo0" in text for text in sent_by(lm, lambda: asyncio.run(graph.ainvoke(state)))
    )


def a_list_in_the_node():
    hops = [dspy.Predict(QA), dspy.Predict(QA)]
    return chain(("n", lambda state: [ask(hop, state) for hop in hops][-1]))


def a_list_in_a_module():
    class Hops(dspy.Module):
        def __init__(self):
            self.hops = [dspy.ChainOfThought(QA), dspy.ChainOfThought(QA)]

        def forward(self, question):
            return [hop(question=question) for hop in self.hops][-1]

    return chain(("n", lambda state: ask(Hops(), state)))


def one_for_each_turn_of_a_loop():
    hops = [dspy.Predict(QA), dspy.Predict(QA)]
    builder = StateGraph(State).add_edge(START, "n")
    builder.add_node("n", lambda state: ask(hops["answer" in state], state) | {"topic": state.get("topic", "") + "."})
    return builder.add_conditional_edges("n", lambda state: END if state["topic"] == ".." else "n").compile()


def two_built_on_each_call():
    def answer(state):
        ask(dspy.Predict(QA), state)
        return ask(dspy.Predict(QA), state)

    return chain(answer)


def two_gathered():
    one, other = dspy.Predict(QA), dspy.Predict(QA)

    async def answer(state):
        await asyncio.gather(one.acall(question="a"))
        await asyncio.gather(other.acall(question="b"))

    return chain(answer)


def two_batches():
    one, other = dspy.Predict(QA), dspy.Predict(QA)
    return chain(("n", lambda state: one.batch([{"question": "a"}]) and other.batch([{"question": "b"}]) and {}))


@pytest.mark.parametrize(
    "build",
    [
        a_list_in_the_node,
        a_list_in_a_module,
        one_for_each_turn_of_a_loop,
        two_built_on_each_call,
        two_gathered,
        two_batches,
    ],
)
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
    with pytest.raises(kit.KitError, match="No predictors were found in 2 rows"):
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
    with pytest.raises(kit.KitError, match="are now 'Edited in place"):
        tuned.invoke({"question": "q"})
