import asyncio
import json
import operator
from pathlib import Path
from typing import Annotated, TypedDict

import dspy
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

import kit
from kit.evaluation.conversations.transcript import as_text
from kit.evaluation.conversations.users import script
from kit.models.usage import USER_NODE
from kit.testing import scripted_chat_model, scripted_lm


@tool
def price(item: str) -> str:
    """The price of an item."""
    return f"{len(item)} euros"


def clerk(prompt):
    last = prompt.messages[-1]
    if last["role"] == "tool":
        return f"It costs {last['content']}."
    if last["content"].startswith("The "):
        return {"tool_calls": [{"name": "price", "args": {"item": last["content"][4:]}}]}
    return "Which item?"


def agent(reply=clerk, **options):
    return create_agent(scripted_chat_model(reply), [price], system_prompt="You sell things.", **options)


def one_node(state, node, **options):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(**options)


def said(graph, rows, inputs, **options):
    report = kit.evaluate(graph, lambda e, p: True, kit.examples(rows, inputs=inputs), **options)
    assert not report.errors, report
    return as_text(report.rows[0].prediction.transcript).splitlines()


LAMP = [
    "User: How much?",
    "Assistant: Which item?",
    "User: The lamp",
    'Tool call: price {"item": "lamp"}',
    "Tool result: 4 euros",
    "Assistant: It costs 4 euros.",
]


def by_function(example, messages):
    return f"The {example.item}" if messages[-1].text == "Which item?" else None


async def by_coroutine(example, messages):
    return by_function(example, messages) if messages else "How much?"


@pytest.mark.parametrize(
    ("row", "inputs", "user"),
    [
        ({"turns": ["How much?", "The lamp"]}, "turns", "turns"),
        ({"Turns": "How much?\n\nThe lamp\n"}, "Turns", "turns"),
        ({"messages": ["How much?", "The lamp"]}, "messages", "messages"),
        ({"opening": "How much?", "later": '["The lamp"]'}, "opening", "later"),
        ({"messages": [{"role": "user", "content": "How much?"}], "item": "lamp"}, "messages", by_function),
        ({"goal": "Not for the agent", "item": "lamp"}, "goal", by_coroutine),
    ],
)
def test_a_row_is_a_conversation_on_a_throwaway_thread(row, inputs, user):
    saver = InMemorySaver()
    assert said(agent(checkpointer=saver), [row], inputs, user=user, real_tools=["price"]) == LAMP
    assert not list(saver.list(None))


def test_a_stored_conversation_gives_the_users_turns():
    assert script([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, ["user", "c"], 7]) == [
        *"ac7"
    ]


def test_an_async_graph_and_a_user_on_the_callers_loop():
    async def node(state):
        return {"messages": [AIMessage(f"{len(state['messages'])} so far")]}

    async def main():
        loop = asyncio.get_running_loop()

        async def user(example, messages):
            assert asyncio.get_running_loop() is loop
            return "More"

        rows = kit.examples([{"text": "Hi", "answer": "5 so far"}], inputs="text")
        metric = kit.graders.exact_match("messages", "answer")
        return await kit.aevaluate(one_node(MessagesState, node), metric, rows, user=user, max_turns=3)

    report = asyncio.run(main())
    assert report.score == 1 and report.rows[0].prediction.ended_by == "max_turns"
    assert "1 of the conversations reached `max_turns`" in str(report)


def shopper(prompt):
    item = prompt.instructions.rpartition("the ")[2]
    return {"Which item?": f"The {item} [END]", "Hello. How can I help?": "How much?"}.get(
        prompt.messages[-1]["content"], "[END]"
    )


def test_a_simulated_user_sees_only_its_goal_and_the_talk_and_is_counted_apart():
    model = scripted_lm(shopper, name="shopper")
    rows = kit.examples([{"goal": "Price the lamp", "answer": "SECRET"}], inputs="goal")
    options = {"user": kit.simulated_user(model), "real_tools": ["price"]}
    report = kit.evaluate(agent("Not me"), lambda e, p: True, rows, lm=scripted_chat_model(clerk), **options)
    assert as_text(report.rows[0].prediction.transcript).splitlines() == LAMP
    assert (report.per_row["calls"], report.usage.by_node[USER_NODE].calls, report.usage.calls) == (3, 3, 6)
    assert [m["role"] for m in model.prompts[-1].messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert "SECRET" not in model.prompts[-1].text and "price {" not in model.prompts[-1].text
    assert not kit.evaluate(agent(), lambda e, p: True, rows, budget=kit.Budget(calls=4), **options).complete


def test_an_outage_of_the_users_model_is_retried_and_never_scored(quick_retries):
    user = kit.simulated_user(scripted_lm([ConnectionResetError("reset"), "Hi", "[END]"]))
    assert said(agent(), [{"goal": "Greet"}], "goal", user=user) == ["User: Hi", "Assistant: Which item?"]


def test_approvals_are_answered_within_a_turn():
    graph = agent(middleware=[HumanInTheLoopMiddleware({"price": True})])
    options = {"on_interrupt": lambda request: {"decisions": [{"type": "approve"}]}, "stand_ins": {"price": "4 euros"}}
    assert said(graph, [{"turns": ["How much?", "The lamp"]}], "turns", user="turns", **options) == LAMP


def test_the_user_answers_a_graph_that_pauses_to_ask():
    def node(state):
        name = interrupt("Your name?")
        return {"messages": [("user", name), ("ai", f"Hello {name}")]}

    lines = said(one_node(MessagesState, node), [{"turns": ["Hi", "Ada", "Again"]}], "turns", user="turns")
    assert [line.partition(": ")[2] for line in lines] == [
        "Hi",
        "Your name?",
        "Ada",
        "Hello Ada",
        "Again",
        "Your name?",
    ]


class Replaced(TypedDict):
    messages: list


class Asked(TypedDict):
    question: str
    history: Annotated[list, operator.add]
    answer: str


@entrypoint(checkpointer=InMemorySaver())
def functional(inputs, previous=None):
    return entrypoint.final(value=f"turn {(previous or 0) + 1}", save=(previous or 0) + 1)


def trimming(state):
    turn = int(state["messages"][0].text[-1]) + 1 if len(state["messages"]) > 1 else 1
    return {"messages": [*(RemoveMessage(m.id) for m in state["messages"]), AIMessage(f"turn {turn}")]}


@pytest.mark.parametrize(
    "graph",
    [
        one_node(Replaced, lambda s: {"messages": [*s["messages"], ("ai", f"turn {len(s['messages']) // 2 + 1}")]}),
        one_node(Asked, lambda s: {"history": [s["question"]], "answer": f"turn {len(s['history']) + 1}"}),
        one_node(MessagesState, trimming),
        functional,
    ],
    ids=["no reducer", "no messages", "trimmed", "functional"],
)
def test_the_transcript_is_whole_whatever_the_state_keeps(graph):
    lines = said(graph, [{"turns": ["a", "a"]}], "turns", user="turns")
    assert lines == ["User: a", "Assistant: turn 1", "User: a", "Assistant: turn 2"]


@pytest.mark.parametrize("kind", ["dspy", "langchain", "kit", "kit in dspy"])
def test_results_of_tools_that_leave_no_message(kind):
    ours = kit.tool(price.func)
    call = {"dspy": dspy.Tool(price.func), "kit": ours, "kit in dspy": dspy.Tool(ours, name="price", args=ours.args)}
    call = call.get(kind, lambda **args: price.invoke(args))
    graph = one_node(Asked, lambda state: {"answer": f"It costs {call(item='lamp')}."})
    assert said(graph, [{"question": ["The lamp"]}], "question", user="question", real_tools=["price"]) == LAMP[2:]


@pytest.mark.parametrize("field", ["messages", "transcript"])
def test_a_judge_sees_the_tool_results(field):
    model = scripted_lm({"reason": "Fine.", "passed": True})
    rows = kit.examples([{"turns": ["How much?", "The lamp"]}], inputs="turns")
    judge = kit.graders.judge("The price is the tool's.", field, lm=model)
    assert kit.evaluate(agent(), judge, rows, user="turns", real_tools=["price"]).score == 1
    assert all(model.prompts[0].text.count(line) == 1 for line in [*LAMP[:-1], "It costs"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "script"}, "Row 1 of the examples: The user needs a value under 'script'"),
        ({"user": "broken"}, "not valid JSON"),
        ({"user": 3}, "`user` must be a column's name"),
        ({"user": by_function, "max_turns": 0}, "`max_turns` must be a whole number"),
        ({"user": by_function}, "plays the user raised AttributeError"),
        ({"user": lambda example, messages: True}, "The user returned True"),
    ],
)
def test_a_fault_of_the_user_is_no_wrong_answer(options, message):
    rows = kit.examples([{"text": "Hi", "broken": '["a", '}], inputs="text")
    with pytest.raises(kit.KitError, match=message):
        kit.evaluate(agent(), lambda e, p: True, rows, **options)


def copies_demos(prompt):
    """Simulated: it gives a price in the shop's form only for a short item, or once it has seen that done."""
    last = prompt.messages[-1]
    if last["role"] == "tool" and int(last["content"].split()[0]) > 4 and "It costs" not in prompt.text:
        return "No idea."
    return clerk(prompt)


def shop_rows(items):
    rows = [{"text": "How much?", "item": item, "answer": f"It costs {len(item)} euros."} for item in items.split()]
    return kit.examples(rows, inputs="text")


@pytest.mark.parametrize("optimizer", ["race", "bootstrap"])
def test_a_compile_tunes_the_agent_but_not_the_user_and_loads_onto_the_live_graph(optimizer):
    writer = scripted_lm(lambda prompt: {"turn": f"The {prompt.inputs['item']}"})

    def user(example, messages):
        if messages[-1].text != "Which item?":
            return None
        return dspy.Predict("item -> turn")(item=example.item, lm=writer).turn

    graph = agent(copies_demos, checkpointer=InMemorySaver())
    splits = {"train": shop_rows("mug rug lamp tent"), "val": shop_rows("clock scarf"), "test": shop_rows("kettle")}
    metric = kit.graders.exact_match("messages", "answer")
    result = kit.compile(graph, metric, **splits, user=user, real_tools=["price"], optimizer=optimizer)
    assert (result.before.score, result.after.score, len(result.predictors)) == (0, 1, 1)
    assert not [note for note in result.notes if "user" in note or "raw thread" in note]
    assert not any(prompt.demos for prompt in writer.prompts)

    result.program.save("tuned.json")
    for demo in json.loads(Path("tuned.json").read_text())["call_sites"][0]["tuning"]["demos"]:
        if demo["reply"] == "Which item?":
            assert demo["request"] == "How much?"
        else:
            item = demo["steps"][0]["tool_calls"][0]["args"]["item"]
            assert demo["request"] == f"User: How much?\nAssistant: Which item?\nUser: The {item}"
    live, config = kit.load("tuned.json", graph).graph, {"configurable": {"thread_id": "1"}}
    live.invoke({"messages": "How much?"}, config)
    assert live.invoke({"messages": "The teapot"}, config)["messages"][-1].text == "It costs 6 euros."


@pytest.mark.parametrize("optimizer", ["race", "labeled"])
def test_how_a_conversation_ends_is_no_demo_for_its_opening(optimizer):
    model = scripted_lm(lambda prompt: {"answer": prompt.inputs["question"].upper()})
    predict = dspy.Predict("question -> answer")
    graph = one_node(Asked, lambda state: {"answer": predict(question=state["question"]).answer})
    rows = kit.examples(
        [{"question": f"a{n}", "then": f"b{n}", "answer": f"B{n}"} for n in range(6)], inputs="question"
    )
    kit.compile(graph, kit.graders.exact_match(), train=rows, user="then", lm=model, optimizer=optimizer)
    assert {"a0", "b0"} <= {prompt.inputs["question"] for prompt in model.prompts}
    assert all(demo["answer"] == demo["question"].upper() for prompt in model.prompts for demo in prompt.demos)
