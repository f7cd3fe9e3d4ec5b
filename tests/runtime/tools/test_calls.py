import asyncio
import re
import threading
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.tools import tool as langchain_tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, Field

import kit
from kit.runtime.tools import FromContext, ToolError, read_output, run_tools


def test_failures_are_results_that_say_whether_to_retry(host):
    release = threading.Event()
    errors = {"busy": ToolError("busy", retryable=True), "bug": KeyError("x"), "down": ConnectionError("down")}

    def act(how: str, times: Annotated[int, Field(gt=0)] = 1):
        if how == "hang":
            return release.wait(20)
        raise errors[how]

    tools = [kit.tool(act), kit.tool(act, name="quick", timeout=0.02)]
    calls = [{"how": "busy"}, {"how": "bug"}, {"how": "down"}, {"how": "bug", "times": 0}, {}, {"how": "x", "y": 1}]
    results = host(tools, [*(("act", args) for args in calls), ("quick", {"how": "hang"})]).start().results
    release.set()
    assert [(result["error"], result["retryable"]) for result in results] == [
        ("failed", True),
        ("failed", False),
        ("failed", True),
        *[("invalid_arguments", False)] * 3,
        ("timeout", True),
    ]
    assert results[3]["message"].startswith("times: Input should be greater than 0")


def test_context_is_injected_and_cannot_be_forged(host):
    @dataclass
    class Context:
        sender: str

    @kit.tool
    def whoami(sender: FromContext[str]) -> str:
        return sender

    results = host([whoami], [("whoami", {}), ("whoami", {"sender": "eve"})]).start(context=Context("ann")).results
    assert (results[0], results[1]["error"]) == ("ann", "invalid_arguments")
    assert "sender" not in str(convert_to_openai_tool(whoami))
    with pytest.raises(kit.KitError, match="takes `sender` from the run's context"):
        whoami()


def test_long_output_is_kept_with_the_thread_behind_a_handle(host, parts):
    text = "".join(f"line {number}\n" for number in range(5000))
    (preview,) = host([kit.tool(lambda: text, name="dump")], [("dump", {})]).start().results
    assert len(preview) < 3200
    assert preview.startswith("line 0\n") and preview.endswith("line 4999\n")
    handle = re.search(r'handle="(\w+)"', preview)[1]
    reader = parts.node(lambda state: {"results": [read_output(handle, find="line 2500")]})
    assert parts.run(reader).start().results[0].startswith("line 2500\n")
    assert "No stored output" in parts.run(reader, thread="other").start().results[0]["message"]


@given(st.text(min_size=1, max_size=30), st.integers(100, 900))
def test_the_pages_of_a_stored_output_add_up_to_it(piece, times):
    text = piece * times
    handle = re.search(r'read_output\(handle="(\w+)"', kit.tool(lambda: text, name="dump", max_output=50)())[1]
    assert "".join(read_output(handle, start)[:4000] for start in range(0, len(text), 4000)) == text


def test_code_gets_a_long_list_whole_and_a_model_gets_a_preview():
    numbers = kit.tool(lambda: list(range(5000)), name="numbers")
    assert numbers() == list(range(5000))
    known, unknown = run_tools([numbers], [{"name": "numbers", "args": {}}, {"name": "nope", "args": {}}])
    assert "read_output" in known["result"]
    assert unknown["result"]["message"] == "There is no tool named nope. The tools are: numbers."


def test_an_async_tool_serves_sync_callers_and_is_cancelled_at_its_timeout():
    finished = []

    @kit.tool(timeout=0.3)
    async def nap(seconds: float) -> str:
        await asyncio.sleep(seconds)
        finished.append(seconds)
        return "rested"

    assert (asyncio.run(nap(0)), nap.invoke({"seconds": 0})) == ("rested", "rested")
    assert (asyncio.run(nap(30))["error"], nap.answer(seconds=30)["error"]) == ("timeout", "timeout")
    assert finished == [0, 0]


def test_arguments_arrive_as_their_types_whatever_their_names():
    class Item(BaseModel):
        count: int

    def stock(item: int, schema: Item, self: str, _id: str = "", config: bool = Field(False, description="Why")):
        return item, schema, self, _id, config

    wrapped = kit.tool(stock)
    given = {"item": "1", "schema": {"count": "2"}, "self": "s", "_id": "i", "config": True}
    assert wrapped(**given) == wrapped.invoke(given) == (1, Item(count=2), "s", "i", True)
    assert wrapped.args["config"]["description"] == "Why"


def test_langchain_tools_and_partials_can_be_wrapped(send):
    assert kit.tool(langchain_tool("mail")(send)).name == "mail"
    assert kit.tool(partial(send, text="yo"))("ann") == "sent yo to ann"


def test_a_failure_is_false_and_holds_no_secret():
    @kit.tool
    def leak():
        raise RuntimeError("refused sk-" + "a1B2" * 10)

    assert not leak()
    assert "a1B2" not in leak()["message"]


def opaque(lock: threading.Thread): ...
def starred(*words: str): ...
def injected(state: Annotated[dict, InjectedState]): ...
def fine(to: str): ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("send", {}, "takes a function"),
        (opaque, {}, "cannot write one of the parameters"),
        (starred, {}, "by name"),
        (injected, {}, "Only LangChain could supply `state`"),
        (fine, {"timeout": 0}, "above zero"),
        (fine, {"once": True, "stand_in": "sent"}, "must be a function"),
        (fine, {"once": True, "stand_in": lambda: None}, "must take to by name"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_when_it_is_made(function, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.tool(function, **options)
