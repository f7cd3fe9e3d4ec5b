"""Runs that would pass Temporal's limits on a payload or a history, if all that they hold were stored."""

import operator
import random
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send
from temporalio import workflow

import kit
from kit.temporal import DurableGraph
from kit.temporal.graphs import limits


class State(TypedDict, total=False):
    document: bytes
    sizes: Annotated[list, operator.add]


def noise(size):
    return random.Random(size).randbytes(size)


def test_a_large_state_beside_a_large_context(server, start, monkeypatch):
    monkeypatch.setattr(workflow.Info, "is_continue_as_new_suggested", lambda info: True)

    def measure(state, runtime: Runtime):
        return {"sizes": [len(state["document"]) + len(runtime.context["index"])]}

    graph = StateGraph(State).add_sequence([measure, ("again", measure)]).add_edge(START, "measure").compile()
    run = start(graph, {"document": noise(1_200_000)}, context={"index": noise(500_000)})
    assert server(run.result())["sizes"] == [1_700_000] * 2
    assert len(server.histories(run.durable.queue)) > 1
    with pytest.raises(kit.KitError, match="input and its context take"):
        start(graph, {"document": noise(1_200_000)}, context={"index": noise(900_000)})


def fanning_out(width, work):
    builder = StateGraph(State).add_node("work", work).add_conditional_edges("work", lambda state: END)
    return builder.add_conditional_edges(START, lambda s: [Send("work", {**s, "n": n}) for n in range(width)]).compile()


def test_sends_of_a_large_document_stay_out_of_the_history(server):
    durable = DurableGraph(fanning_out(24, lambda state: {"sizes": [len(state["document"])]}), "sends")
    server.serve(lambda: [durable.worker(server.client)])
    run = server(durable.start(server.client, {"document": noise(200_000)}, id=f"sends-{random.random()}"))
    assert server(run.result())["sizes"] == [200_000] * 24
    assert sum(event.ByteSize() for event in server(run.handle.fetch_history()).events) < 1_200_000


def test_a_step_that_fills_the_history_goes_on_in_a_new_run_and_repeats_no_node(server, start, monkeypatch):
    monkeypatch.setattr(limits, "FULL_HISTORY_EVENTS", 30)
    monkeypatch.setattr("kit.temporal.graphs.workflow.BYTES_IN_FLIGHT", 20_000)
    calls = []
    run = start(fanning_out(12, lambda state: calls.append(state["n"]) or {"sizes": [state["n"]]}), {"document": b""})
    assert server(run.result())["sizes"] == sorted(calls) == list(range(12))
    assert len(server.histories(run.durable.queue)) > 1
