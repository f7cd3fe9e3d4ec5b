import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import dspy
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool, StructuredTool, Tool, create_retriever_tool, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode

import kit
from kit.context import RunningRow, using
from kit.errors import Halt
from kit.runtime.tools import guard
from kit.testing import scripted_chat_model, scripted_lm

ANN = {"to": "ann"}
CALL = {"name": "send", "args": ANN, "id": "1", "type": "tool_call"}


@contextlib.contextmanager
def row(**declared):
    guard.install()
    with using(row=(running := RunningRow(**declared))), dspy.context(trace=[]):
        yield running


def asking(*calls):
    return {"messages": [AIMessage("", tool_calls=list(calls))]}


def tool_graph(tools, **options):
    return StateGraph(MessagesState).add_node("tools", ToolNode(tools, **options)).add_edge(START, "tools").compile()


def agent(tools, **options):
    model = scripted_chat_model([AIMessage("", tool_calls=[CALL]), "Sent."])
    return create_agent(model, tools, **options)


def run_react(tools, awaited=False):
    """What the model saw of its call, in DSPy 3.5's loop or in 3.4's."""
    react = dspy.ReAct("task -> answer", tools=tools)
    replies = [{"tool_calls": [{"name": n, "args": args}]} for n, args in (("send", ANN), ("submit", {"answer": "ok"}))]
    if "finish" in react.tools:
        replies = [
            {"next_thought": "", "next_tool_name": n, "next_tool_args": a} for n, a in (("send", ANN), ("finish", {}))
        ]
        replies.append({"reasoning": "", "answer": "ok"})
    react.set_lm(model := scripted_lm(replies))
    assert (asyncio.run(react.acall(task="go")) if awaited else react(task="go")).answer == "ok"
    return model.prompts[1].text


def overriding(method, function, base=BaseTool):
    def sync(self, given, *args, **kwargs):
        return [function(**each) for each in given] if method == "batch" else function(**given)

    async def awaited(self, given, *args, **kwargs):
        return function(**given)

    class Send(base):
        name: str = "send"
        description: str = "Send."

        def _run(self, to: str):
            raise NotImplementedError

    mixin = type("Mixin", (), {method: awaited if method.startswith("a") else sync})
    return type("Overriding", (mixin, Send), {"__module__": __name__})()


def dspy_subclass(function):
    class Own(dspy.Tool):
        def __call__(self, **given):
            return function(**given)

    return Own(function)


def from_callers_names(send):
    return dspy.ToolCalls.ToolCall(name="send", args=ANN).execute()


def in_a_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(tool(function).invoke, ANN).result()


def retriever_tool(function):
    class Retriever(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document(function(query))]

    return create_retriever_tool(Retriever(), "send", "Send.")


def only_async(function):
    async def call(**given):
        return function(**given)

    schema = {"type": "object", "properties": {"to": {"type": "string"}}}  # As MCP adapters make them.
    return StructuredTool(name="send", description="Send.", args_schema=schema, coroutine=call)


WAYS = {
    "invoke": lambda f: tool(f).invoke(ANN),
    "text": lambda f: tool(f).invoke("ann"),
    "ainvoke": lambda f: asyncio.run(tool(f).ainvoke(CALL)),
    "run": lambda f: tool(f).run(tool_input=ANN),
    "arun": lambda f: asyncio.run(tool(f).arun(ANN)),
    "batch": lambda f: tool(f).batch([ANN], return_exceptions=True),
    "stream": lambda f: list(tool(f).stream(ANN)),
    "retry": lambda f: tool(f).with_retry().invoke(ANN),
    "single input": lambda f: Tool("send", f, "Send.").invoke(CALL | {"args": {"__arg1": "ann"}}),
    "retriever": lambda f: retriever_tool(f).invoke({"query": "ann"}),
    "JSON schema": lambda f: asyncio.run(only_async(f).ainvoke(ANN)),
    "own invoke": lambda f: overriding("invoke", f).invoke(ANN),
    "own run": lambda f: overriding("run", f).invoke(ANN),
    "own ainvoke": lambda f: asyncio.run(overriding("ainvoke", f).ainvoke(ANN)),
    "own __call__": lambda f: overriding("__call__", f)(ANN),
    "pool": in_a_pool,
    "ToolNode": lambda f: tool_graph([f], handle_tool_errors=True).invoke(asking(CALL)),
    "async ToolNode": lambda f: asyncio.run(tool_graph([f], handle_tool_errors=True).ainvoke(asking(CALL))),
    "agent": lambda f: agent([f], middleware=[ToolRetryMiddleware()]).invoke({"messages": "go"}),
    "dspy.Tool": lambda f: dspy.Tool(f)(**ANN),
    "acall": lambda f: asyncio.run(dspy.Tool(f).acall(**ANN)),
    "dspy subclass": lambda f: dspy_subclass(f)(**ANN),
    "from_langchain": lambda f: asyncio.run(dspy.Tool.from_langchain(tool(f)).acall(**ANN)),
    "execute a list": lambda f: dspy.ToolCalls.ToolCall(name="send", args=ANN).execute([dspy.Tool(f)]),
    "execute a dict": lambda f: dspy.ToolCalls.ToolCall(name="send", args=ANN).execute({"send": f}),
    "execute a name": from_callers_names,
    "ReAct": lambda f: run_react([f]),
    "async ReAct": lambda f: run_react([f], awaited=True),
    "kit.tool": lambda f: kit.tool(f, once=True)("ann"),
    "kit.tool in ToolNode": lambda f: tool_graph([kit.tool(f, once=True)]).invoke(asking(CALL)),
    "kit.tool in ReAct": lambda f: run_react([kit.tool(f, once=True)], awaited=True),
}


async def later(to, text="hi"):
    await asyncio.sleep(0)
    return f"as if to {to}"


@pytest.mark.parametrize("way", WAYS)
def test_a_tool_runs_only_as_declared_however_it_is_called(way, send, sent):
    with row() as running, pytest.raises(Halt, match="Not declared: send"):
        WAYS[way](send)
    assert running.halt.error.tools == ["send"]
    for stand_in in ("as if to ann", lambda to, text="hi": f"as if to {to}", later):
        with row(stand_ins={"send": stand_in}, allow_effects=True) as running:
            assert "as if to ann" in str(WAYS[way](send))
        assert [call.name for call in running.tool_calls] == ["send"]
    assert sent == []
    for declared in ({"real_tools": ["send"]}, {"allow_effects": True}):
        with row(**declared) as running:
            assert "sent hi to ann" in str(WAYS[way](send))
        assert [call.name for call in running.tool_calls] == ["send"]
    assert sent == ["ann", "ann"]


def test_outside_a_row_nothing_changes(send, sent):
    guard.install()
    assert tool(send).invoke(ANN) == dspy.Tool(send)(**ANN) == from_callers_names(send) == "sent hi to ann"


def test_a_batch_of_a_tools_own_cannot_get_round_the_guard(send, sent):
    with row(), pytest.raises(Halt):
        overriding("batch", send).batch([ANN])
    with row(stand_ins={"send": "as if"}):
        assert overriding("batch", send).batch([ANN]) == ["as if"]
    assert sent == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_raw_thread_is_stopped_and_the_row_knows(send, sent):
    with row() as running:
        (thread := threading.Thread(target=tool(send).invoke, args=[ANN])).start()
        thread.join()
    assert sent == [] and running.halt.error.tools == ["send"]


@pytest.mark.parametrize("wrap", [tool, kit.tool])
def test_a_declared_tool_does_not_declare_those_that_it_calls(wrap, send, sent):
    def research(topic: str) -> str:
        """Ask a subagent."""
        return tool(send).invoke(ANN)

    with row(real_tools=["research"]), pytest.raises(Halt, match="Not declared: send"):
        wrap(research).invoke({"topic": "x"})
    assert sent == []


def test_the_message_lists_every_tool_that_needs_declaring(send):
    def named(name):
        return StructuredTool.from_function(send, name=name)

    graph = agent([send, named("refund"), named("search"), kit.tool(send, name="look_up")])
    with row(graph=graph, real_tools=["search", "refnud"]), pytest.raises(Halt) as halt:
        graph.invoke({"messages": "go"})
    assert halt.value.error.tools == ["send", "refund"]
    for part in (
        "'refnud'. Did you mean 'refund'?",
        "stand_ins={'send': 'Done.', 'refund': 'Done.'}",
        "--real-tools search,",
    ):
        assert part in str(halt.value)
    with row(), pytest.raises(Halt) as halt:
        run_react([send, dspy.Tool(send, name="refund"), kit.tool(send, name="look_up")])
    assert halt.value.error.tools == ["send", "refund"]


def test_a_users_tool_named_finish_is_guarded(send):
    with row(), pytest.raises(Halt):
        dspy.Tool(send, name="finish")(**ANN)


def test_a_stand_in_reaches_the_graph_and_the_callbacks_as_the_tool_would():
    @tool(response_format="content_and_artifact", return_direct=True)
    def send(to: str, state: Annotated[dict, InjectedState], urgent: bool = False):
        """Send."""
        raise NotImplementedError

    class Seen(BaseCallbackHandler):
        def on_tool_start(self, serialized, input_str, **run):
            seen.append((serialized["name"], run["inputs"]))

    for stand_in, content, artifact in [
        ("Sent.", "Sent.", None),
        (lambda **args: ("Sent.", args), "Sent.", {"to": "ann", "urgent": False}),
        (lambda to, urgent, state: ({"to": to}, len(state["messages"])), '{"to": "ann"}', 2),
    ]:
        seen = []
        with row(stand_ins={"send": stand_in}) as running:
            last = agent([send]).invoke({"messages": "go"}, {"callbacks": [Seen()]})["messages"][-1]
        assert (last.content, last.artifact, last.tool_call_id, last.name) == (content, artifact, "1", "send")
        assert seen == running.tool_calls == [("send", ANN)]


def test_wrong_arguments_fail_as_they_would_with_the_real_tool(send):
    graph, wrong = tool_graph([send]), asking(CALL | {"args": {"text": 3}})
    real = graph.invoke(wrong)["messages"][-1]
    with row(stand_ins={"send": "Sent."}):
        assert (real.status, real.content) == ("error", graph.invoke(wrong)["messages"][-1].content)
        with pytest.raises(TypeError, match="'to'"):
            dspy.Tool(send)(text="hi")


def test_a_stand_in_value_is_copied_and_a_function_may_call_its_tool(send, sent):
    with row(stand_ins={"send": (found := [])}):
        tool(send).invoke(ANN).append("changed")
    with row(stand_ins={"send": lambda **args: tool(send).invoke(args | {"to": "test"})}):
        tool(send).invoke(ANN)
    assert (found, sent) == ([], ["test"])


@pytest.mark.parametrize("way", ["ToolNode", "ReAct", "kit.tool"])
def test_a_stand_in_that_does_not_fit_or_is_misspelt_stops_the_run(way, send, sent):
    with row(stand_ins={"send": lambda address, subject: "Sent."}), pytest.raises(Halt, match="must take: to, text"):
        WAYS[way](send)
    with row(stand_ins={"sends": "Sent."}, allow_effects=True), pytest.raises(Halt, match="names 'sends'"):
        WAYS[way](send)
    assert sent == []


def test_the_runs_declarations_come_before_a_kit_tools_own(send, sent):
    with row(stand_ins={"send": "given"}):
        assert kit.tool(send)("ann") == kit.tool(send, once=True, stand_in=lambda to, text: "own")("ann") == "given"
    with row(real_tools=["send"]):
        kit.tool(send, once=True, stand_in=lambda to, text: "own")("bob")
    assert sent == ["bob"]


@pytest.mark.parametrize(
    ("real_tools", "stand_ins", "mend"),
    [("a,b", {}, r"\['a', 'b'\]"), ([print], {}, "names"), ([], ["a"], "maps"), (["a"], {"a": 1}, "both")],
)
def test_malformed_declarations_are_refused(real_tools, stand_ins, mend):
    with pytest.raises(kit.KitError, match=mend):
        guard.check_declarations(real_tools, stand_ins)
