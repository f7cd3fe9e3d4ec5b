import asyncio
import re
import sys

import dspy
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from mcp import types
from mcp.server import Server

import kit
from kit.runtime.mcp import mcp_tools
from kit.runtime.schemas import problems

SERVER = '''
import os, anyio
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server, notes, read_only = MCPServer("notes"), [], ToolAnnotations(read_only_hint=True)

@server.tool(annotations=read_only)
def count(plus: int = 0) -> int:
    """Count the notes."""
    if plus < 0:
        raise ToolError("plus is negative")
    return len(notes) + plus

@server.tool(annotations=read_only)
async def hang() -> None:
    await anyio.sleep(60)

@server.tool()
def add(note: str) -> str:
    notes.append(note)
    return "added"

@server.tool()
def die() -> None:
    os._exit(1)

server.run()
'''
COMMAND = [sys.executable, "-c", SERVER]
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(scope="module")
def tools():
    with mcp_tools(COMMAND, {"hang": {"timeout": 0.1}}) as listed:
        yield {each.name: each for each in listed}


def started(tool, **args):
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool])).add_edge(START, "tools")
    graph = builder.compile(checkpointer=InMemorySaver())
    call = AIMessage("", tool_calls=[{"name": tool.name, "args": args, "id": "1"}])
    return graph, graph.invoke({"messages": [call]}, THREAD)


def test_a_tool_that_may_write_needs_approval(tools):
    graph, state = started(tools["add"], note="milk")
    assert (state["__interrupt__"][0].value["args"], tools["count"]()) == ({"note": "milk"}, "0")
    assert asyncio.run(graph.ainvoke(Command(resume=True), THREAD))["messages"][-1].content == "added"
    assert asyncio.run(tools["count"].acall(plus=1)) == "2"


def test_failures_are_structured(tools):
    assert tools["count"](plus="x")["error"] == "invalid_arguments"
    assert "plus is negative" in tools["count"](plus=-1)["message"]
    assert tools["hang"]()["error"] == "timeout"


def test_react_sees_the_servers_schema(tools):
    seen = dspy.ReAct("task -> answer", tools=list(tools.values())).tools["count"]
    assert (seen.desc, seen.args["plus"]["type"]) == ("Count the notes.", "integer")


def test_a_server_that_dies_in_a_call_leaves_the_effect_unknown():
    with pytest.raises(ZeroDivisionError), mcp_tools(COMMAND, {"die": {"approve": False, "once": True}}) as listed:
        _, state = started(listed[-1])
        assert state["__interrupt__"][0].value["kind"] == "unknown_effect"
        raise ZeroDivisionError  # the caller's own error comes out as it is


@pytest.mark.parametrize("command", [["./no-such-server"], [sys.executable, "-c", ""]])
def test_a_server_that_does_not_start(command):
    with pytest.raises(kit.KitError, match="Cannot reach the MCP server"), mcp_tools(command):
        pass


WORD = {"type": "object", "properties": {"word": {"type": "string", "pattern": r"^\p{L}+$"}}}
NAMES = ["files.read", "files_read", "3d/print", "x" * 100]


@pytest.mark.parametrize("last_cursor", [None, ""])
def test_pages_names_patterns_and_structured_results(last_cursor):
    async def list_tools(context, params):
        names, cursor = (NAMES[:1], "") if params is None or params.cursor is None else (NAMES[1:], last_cursor)
        hints = types.ToolAnnotations(read_only_hint=True)
        listed = [types.Tool(name=name, input_schema=WORD, output_schema=WORD, annotations=hints) for name in names]
        return types.ListToolsResult(tools=listed, next_cursor=cursor)

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(text=params.name)], structured_content=params.arguments)

    with mcp_tools(Server("paged", on_list_tools=list_tools, on_call_tool=call_tool), {"files.read": {}}) as tools:
        assert len({each.name for each in tools}) == 4 and tools[1].name == "files_read"
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", each.name) for each in tools)
        assert [each(word="été") for each in tools] == [f'{name}\n{{"word": "été"}}' for name in NAMES]
        assert tools[0](word="3")["error"] == "invalid_arguments"


def test_patterns_for_names_may_use_unicode_classes():
    schema = {"patternProperties": {r"^\p{Lu}": {"type": "integer"}}, "additionalProperties": False}
    assert [len(problems(schema, value)) for value in ({"É.": 1}, {"É": "x"}, {"é": 1}, {})] == [0, 1, 1, 0]
