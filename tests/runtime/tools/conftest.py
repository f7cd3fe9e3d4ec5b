"""Every place that can call a tool, behind one interface. Each follows a plan: turns of (name, args) calls."""

import asyncio
import json
import operator
from typing import Annotated, TypedDict

import dspy
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

import kit
from kit.runtime.tools import arun_tools, run_tools
from kit.testing import scripted_lm

ReAct = dspy.ReActV2 if dspy.__version__.startswith("3.4") else dspy.ReAct


class State(TypedDict, total=False):
    results: list
    turns: Annotated[list, operator.add]


def one_node(function, state=State, **options):
    return StateGraph(state).add_node("work", function, **options).add_edge(START, "work")


def as_calls(turn):
    return [{"name": name, "args": args} for name, args in turn]


def plain(tools, plan, awaited):
    named = {each.name: each for each in tools}

    def work(state):
        return {"results": [named[name](**args) for turn in plan for name, args in turn]}

    async def awork(state):
        turns = [await asyncio.gather(*(named[name].acall(**args) for name, args in turn)) for turn in plan]
        return {"results": [result for turn in turns for result in turn]}

    return one_node(awork if awaited else work)


def loop(tools, plan, awaited):
    def finish(state, steps):
        return {"turns": [1], "results": state.get("results", []) + [step["result"] for step in steps]}

    def work(state):
        return finish(state, run_tools(tools, as_calls(plan[len(state["turns"])])))

    async def awork(state):
        return finish(state, await arun_tools(tools, as_calls(plan[len(state["turns"])])))

    builder = one_node(awork if awaited else work)
    return builder.add_conditional_edges("work", lambda state: "work" if len(state["turns"]) < len(plan) else END)


def react_lm(plan):
    def reply(prompt):
        turn = sum(message["role"] == "assistant" for message in prompt.messages)
        calls = plan[turn] if turn < len(plan) else [("submit", {"answer": "done"})]
        return {"next_thought": "Next.", "tool_calls": {"tool_calls": as_calls(calls)}}

    return scripted_lm(reply)


def react(tools, plan, awaited, lm=None):
    agent = ReAct("task -> answer", tools=tools)
    agent.set_lm(lm or react_lm(plan))

    def finish(prediction):
        turns = [event["tool_calls"].tool_call_results.tool_call_results for event in prediction.history.messages]
        return {"results": [result.value for turn in turns[:-1] for result in turn]}

    async def awork(state):
        return finish(await agent.acall(task="go"))

    return one_node(awork if awaited else lambda state: finish(agent(task="go")))


class PlannedChat(BaseChatModel):
    plan: list

    @property
    def _llm_type(self):
        return "planned"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        turn = sum(isinstance(message, AIMessage) for message in messages)
        calls = as_calls(self.plan[turn]) if turn < len(self.plan) else []
        calls = [call | {"id": f"{turn}-{index}"} for index, call in enumerate(calls)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def tool_node(tools, plan, awaited):
    model = PlannedChat(plan=plan)
    builder = one_node(lambda state: {"messages": [model.invoke(state["messages"])]}, MessagesState)
    builder.add_node("tools", ToolNode(tools)).add_edge("tools", "work")
    return builder.add_conditional_edges("work", tools_condition)


def agent_in_a_subgraph(tools, plan, awaited):
    return one_node(create_agent(PlannedChat(plan=plan), tools), MessagesState)


class Run:
    """One thread of a graph."""

    def __init__(self, builder, saver, awaited=False, thread="t"):
        self.graph, self.awaited, self.saver = builder.compile(checkpointer=saver), awaited, saver
        self.config = {"configurable": {"thread_id": thread}}

    def send(self, given, **options):
        if self.awaited:
            self.state = asyncio.run(self.graph.ainvoke(given, self.config, **options))
        else:
            self.state = self.graph.invoke(given, self.config, **options)
        return self

    def start(self, **options):
        return self.send({"messages": [("user", "go")], "turns": []}, **options)

    def answer(self, value, **options):
        return self.send(Command(resume=value), **options)

    @property
    def requests(self):
        return [pause.value for pause in self.state.get("__interrupt__", [])]

    @property
    def request(self):
        (request,) = self.requests
        return request

    @property
    def results(self):
        assert not self.requests
        if "results" in self.state:
            return self.state["results"]
        replies = [message for message in self.state["messages"] if isinstance(message, ToolMessage)]
        return [json.loads(reply.text) if reply.status == "error" else reply.text for reply in replies]


@pytest.fixture
def saver(tmp_path):
    return kit.checkpointer(tmp_path / "threads.db")


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def awaited(request):
    return request.param


@pytest.fixture(params=[plain, loop, react, tool_node, agent_in_a_subgraph])
def host(request, awaited, saver):
    return lambda tools, *plan, saver=saver: Run(request.param(tools, list(plan), awaited), saver, awaited)


@pytest.fixture
def parts(saver):
    """For tests that build a graph of their own."""

    class Parts:
        node, react_graph, planned_lm = map(staticmethod, (one_node, react, react_lm))
        react_class = ReAct

        @staticmethod
        def run(builder, saver=saver, **options):
            return Run(builder, saver, **options)

    return Parts


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    def send(to: str, text: str = "hi") -> str:
        """Send a message."""
        sent.append(to)
        return f"sent {text} to {to}"

    return send
