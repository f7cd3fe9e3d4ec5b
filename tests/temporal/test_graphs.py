"""Graphs as workflows, against the same graphs run locally."""

import asyncio
import inspect
import operator
import os
import random
from dataclasses import dataclass
from typing import Annotated, TypedDict

import dspy
import pytest
from langchain.agents import create_agent
from langchain_core.messages import RemoveMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.errors import NodeError
from langgraph.func import entrypoint
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from temporalio import workflow

import kit
from kit.temporal import DurableGraph, connection, timer
from kit.temporal.graphs import retries
from kit.temporal.graphs.errors import NotAdaptable
from kit.testing import scripted_chat_model
from tests.shapes import State, chain, mark, rows, two_steps


def activities(history):
    scheduled = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name.partition(".")[2] for name in scheduled if name]


def single(node, state=State, **options):
    return StateGraph(state).add_node("only", node, **options).add_edge(START, "only")


def test_a_tuned_graph_sends_its_prompts_from_activities_and_is_not_changed(server, start, lm, tmp_path):
    import mlflow

    program = mark(kit.GraphProgram(graph := two_steps()).discover(rows(1)))
    nodes = {
        name: (spec.runnable.func, spec.runnable.afunc, spec.metadata) for name, spec in graph.builder.nodes.items()
    }
    expected = program.graph.invoke({"question": "word1"})
    kit.track(tmp_path / "mlruns")
    run = start(program.graph, {"question": "word1"})
    assert server(run.result()) == expected
    assert [prompt.instructions for prompt in lm.prompts[-2:]] == ["tuned0", "tuned1"]
    history = server(run.handle.fetch_history())
    assert activities(history) == ["first", "second"]
    assert nodes == {name: (s.runnable.func, s.runnable.afunc, s.metadata) for name, s in graph.builder.nodes.items()}
    mlflow.flush_trace_async_logging()
    assert len(mlflow.search_traces(return_type="list")) == 2


class Sum(BaseModel):
    numbers: tuple[int, ...] = ()
    squares: Annotated[list[int], operator.add] = []
    answer: str = ""
    topic: str = ""


@dataclass
class Offset:
    by: int


def test_sends_routers_commands_subgraphs_context_and_typed_state(server, start, lm):
    async def square(number: int, runtime: Runtime[Offset]):
        return {"squares": [number**2 + runtime.context.by]}

    def leave(state):
        return Command(graph=Command.PARENT, goto="respond", update={"topic": "word3"})

    builder = StateGraph(Sum, Offset).add_node(square).add_node("inner", chain(leave), destinations=("respond",))
    builder.add_node("respond", kit.node(dspy.ChainOfThought("topic -> answer"))).add_edge("square", "inner")
    builder.add_conditional_edges(START, lambda state: [Send("square", n) for n in state.numbers])
    graph, given = builder.compile(), {"numbers": (1, 2, 3)}
    expected = asyncio.run(graph.ainvoke(given, context=Offset(1)))
    assert server(start(graph, given, context=Offset(1)).result()) == expected
    assert expected["squares"] == [2, 5, 10] and expected["answer"] == "WORD3"


def test_a_langchain_agent_whose_tool_reads_the_state(server, start):
    @tool
    def count(runtime: ToolRuntime) -> int:
        """Count the messages."""
        return len(runtime.state["messages"])

    model = scripted_chat_model([{"tool_calls": [{"name": "count", "args": {}}]}, "Done."])
    state = server(start(create_agent(model, [count]), {"messages": ["Hello"]}).result())
    assert [message.text for message in state["messages"]] == ["Hello", "", "2", "Done."]


@pytest.mark.parametrize(
    ("error", "policy", "attempts"),
    [
        (ConnectionError("down"), None, 4),
        (dspy.LMRateLimitError("slow down"), None, 4),
        (ValueError("bad argument"), None, 1),
        (ValueError("worth it"), RetryPolicy(0.01, max_attempts=2, retry_on=ValueError), 2),
        (dspy.LMAuthError("bad key sk-A1b2C3d4E5f6G7h8I9j0"), RetryPolicy(0.01, retry_on=Exception), 1),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(server, start, monkeypatch, error, policy, attempts):
    monkeypatch.setattr(retries, "DEFAULT", retries.DEFAULT._replace(initial_interval=0.01))
    seen = []

    def fail(state, runtime: Runtime):
        seen.append(runtime.execution_info.node_attempt)
        raise error

    run = start(single(fail, retry_policy=policy).compile(), {})
    with pytest.raises(kit.KitError, match=type(error).__name__):
        server(run.result())
    assert seen == list(range(1, attempts + 1))
    assert b"sk-A1" not in b"".join(event.SerializeToString() for event in server(run.handle.fetch_history()).events)


def test_a_default_error_handler_sees_the_class_of_the_error(server, start):
    def handle(state, error: NodeError):
        return {"answer": f"{error.node} {isinstance(error.error, KeyError)} {error.error}"}

    graph = single(lambda state: state["topic"]).set_node_defaults(error_handler=handle).compile()
    assert server(start(graph, {"question": "q"}).result()) == graph.invoke({"question": "q"})


@pytest.mark.parametrize("has_checkpointer", [False, True])
def test_questions_are_answered_in_turn_across_a_change_of_worker(server, start, has_checkpointer):
    typed = {"response_schema": int} if "response_schema" in inspect.signature(interrupt).parameters else {}

    def ask(state):
        return {"answer": f"{interrupt('name?')} {interrupt('age?', **typed)}"}

    saver = kit.checkpointer("threads.db") if has_checkpointer else None
    run = start(
        chain(("outer", chain(ask)), ("last", lambda s: None), checkpointer=saver, interrupt_before=["last"]), {}
    )
    [name] = server(run.wait())
    run.stop_worker()
    server.serve(lambda: [run.durable.worker(server.client)])
    server(run.answer(name.id, "Ada"))
    [age] = server(run.wait())
    assert (name.value, age.value) == ("name?", "age?")
    for pause, answer, complaint in [(name, "Eve", "not waiting on"), (age, "old", "does not fit")][: 1 + len(typed)]:
        with pytest.raises(kit.KitError, match=complaint):
            server(run.answer(pause.id, answer))
    server(run.handle.signal("answer", args=["no such pause", 1]))
    server(run.handle.signal("answer", args=[age.id, 36]))
    [stop] = server(run.wait())
    assert stop.value == {"kind": "breakpoint", "next": ("last",)}
    server(run.answer(stop.id, None))
    assert server(run.wait()) == []
    assert server(run.result()) == {"answer": "Ada 36"}


@pytest.mark.parametrize("database", ["threads.db", os.environ.get("KIT_TEST_POSTGRES")], ids=["sqlite", "postgres"])
def test_an_approved_effect_and_its_draft_happen_once_though_the_node_is_retried(server, start, lm, database):
    if not database:
        pytest.skip("needs a PostgreSQL server: export KIT_TEST_POSTGRES=$(.ci/postgres)")
    sent, draft = [], dspy.Predict("question -> answer")
    send = kit.tool(lambda text: sent.append(text), name="send", approve=True)

    def node(state, runtime: Runtime):
        send(draft(question=state["question"]).answer)
        if runtime.execution_info.node_attempt == 1:
            raise ConnectionError
        return {"answer": "sent"}

    graph = single(node, retry_policy=RetryPolicy(0.01)).compile(saver := kit.checkpointer(database))
    run = start(graph, {"question": "word3"})
    [request] = server(run.wait())
    assert (request.value["args"], sent) == ({"text": "WORD3"}, [])
    assert server(run.handle.query("pending")) == [{"id": request.id, "value": request.value}]
    with pytest.raises(kit.KitError, match="does not answer this approval"):
        server(run.answer(request.id, "yes"))
    server(run.answer(request.id, {"args": {"text": "edited"}}))
    assert server(run.result())["answer"] == "sent"
    assert (sent, len(lm.prompts)) == (["edited"], 1)
    assert saver.records.items(f"temporal:{run.handle.id}") == []
    with pytest.raises(kit.KitError, match="already"):
        server(run.durable.start(server.client, {}, id=run.handle.id))


def test_an_effect_needs_one_checkpointer_for_all_workers(server, start, monkeypatch):
    monkeypatch.setattr(retries, "DEFAULT", retries.DEFAULT._replace(max_attempts=-2))
    send = kit.tool(lambda: pytest.fail("sent"), name="send", approve=True)
    builder = single(lambda state: send() and None)
    with pytest.raises(kit.KitError, match=r"cannot record effects. Use kit.checkpointer"):
        server(start(builder.compile(), {}).result())
    run = start(builder.compile(kit.checkpointer("here.db")), {})
    [request] = server(run.wait())
    run.stop_worker()
    elsewhere = DurableGraph(builder.compile(kit.checkpointer("there.db")), run.durable.name)
    server.serve(lambda: [elsewhere.worker(server.client)])
    server(run.answer(request.id, True))
    with pytest.raises(kit.KitError, match="has another checkpointer"):
        server(run.result())


@pytest.mark.parametrize("annotation", [Annotated[list, add_messages], kit.Messages], ids=["stock", "delta"])
def test_a_long_run_continues_as_new_and_replays_with_the_same_message_ids(server, start, monkeypatch, annotation):
    monkeypatch.setattr(
        workflow.Info, "is_continue_as_new_suggested", lambda info: info.get_current_history_length() > 20
    )

    def talk(state):
        messages = state["messages"]
        forgotten = [RemoveMessage(messages[0].id)] if len(messages) > 2 else []
        return {"messages": [*forgotten, ("ai", str(state["turn"]))], "turn": state["turn"] + 1}

    builder = single(talk, TypedDict("Chat", {"messages": annotation, "turn": int}))
    graph = builder.add_conditional_edges("only", lambda state: "only" if state["turn"] < 6 else END).compile()
    run = start(graph, {"messages": "Hello", "turn": 0})
    assert [message.text for message in server(run.result())["messages"]] == ["3", "4", "5"]
    assert len(server.histories(run.durable.queue)) > 2
    with pytest.raises(kit.KitError, match="GraphRecursionError"):
        server(start(graph.with_config(recursion_limit=4), {"messages": "Hello", "turn": 0}).result())


def test_a_node_runs_again_on_an_equal_state(server, start):
    polls = iter(["no", "no", "no", "yes"])
    builder = single(lambda state: {"answer": next(polls)})
    graph = builder.add_conditional_edges("only", lambda state: "only" if state["answer"] == "no" else END).compile()
    assert server(start(graph, {}).result()) == {"answer": "yes"}


def test_a_timer_is_temporals_and_no_worker_is_an_error(server, start, monkeypatch, until):
    run = start(single(timer(3600)).compile(), {})
    timers = until(
        lambda: [e for e in server(run.handle.fetch_history()).events if e.HasField("timer_started_event_attributes")]
    )
    assert timers[0].timer_started_event_attributes.start_to_fire_timeout.seconds == 3600
    run.stop_worker()
    with monkeypatch.context() as patch, pytest.raises(kit.KitError, match="No worker has answered"):
        patch.setattr(connection, "WORKER_WAIT_SECONDS", 1)
        server(run.wait())
    server.serve(lambda: [run.durable.worker(server.client)])
    server(run.handle.cancel())
    with pytest.raises(kit.KitError, match="failed: Workflow cancelled"):
        server(run.result())
    with pytest.raises(kit.KitError, match="no run named 'missing'"):
        server(run.durable.run(server.client, "missing").result())


def test_a_wide_step_with_large_inputs_fits_temporals_messages(server, start):
    text = random.Random(0).randbytes(600_000).hex()
    graph = StateGraph(Sum).add_node("fill", lambda state: {"topic": text}).add_edge(START, "fill")
    for number in range(7):
        graph.add_node(f"n{number}", lambda state: {"squares": [len(state.topic)]}).add_edge("fill", f"n{number}")
    assert server(start(graph.compile(), {"topic": ""}).result())["squares"] == [len(text)] * 7


@pytest.mark.parametrize(
    ("value", "complaint"),
    [("sk-A1b2C3d4E5f6G7h8I9j0", "looks like a credential"), (object(), "cannot be kept"), (None, "Keep large values")],
    ids=["credential", "unstorable", "large"],
)
def test_what_a_history_must_not_hold_is_refused_by_name(server, start, value, complaint):
    value = value or random.Random(0).randbytes(1_500_000)
    run = start(single(lambda state: {"answer": value}).compile(), {})
    with pytest.raises(kit.KitError, match=f"node 'only'.*{complaint}"):
        server(run.result())
    with pytest.raises(kit.KitError, match=f"The run's input.*{complaint}"):
        server(run.durable.start(server.client, {"question": value}, id="refused"))


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (single(lambda s: s), "builder.compile"),
        (entrypoint()(lambda given: given), "@entrypoint"),
        (single(lambda s: s).compile(store=InMemoryStore()), "InMemoryStore"),
        (single(lambda s: s, cache_policy=CachePolicy()).compile(cache=InMemoryCache()), "'only' has a cache_policy"),
        (single(lambda s: s, metadata={"execute_in": "workflow"}).compile(), "'only' sets execute_in"),
        (single(chain(("a", lambda s: s), interrupt_before=["a"])).compile(), "'only' has a breakpoint"),
        (
            single(chain(("a", chain(("b", lambda s: s), checkpointer=True)))).compile(),
            "'only/a' has checkpointer=True",
        ),
    ],
)
def test_what_cannot_be_adapted_is_refused_by_name(graph, complaint):
    with pytest.raises(NotAdaptable, match=complaint):
        DurableGraph(graph, "refused")


def test_the_queue_follows_the_shape_of_a_graph_and_not_its_code():
    one, edited, longer = (chain(*[(name, lambda s: None) for name in names]) for names in ("ab", "ab", "abc"))
    assert DurableGraph(one, "g").queue == DurableGraph(edited, "g").queue != DurableGraph(longer, "g").queue
