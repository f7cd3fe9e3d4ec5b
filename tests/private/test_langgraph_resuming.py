"""Each test fails by name when a LangGraph upgrade moves what a resume or a subagent's place relies on."""

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.types import Command, interrupt

import kit
from kit.private.langgraph.graphs import is_task_run
from kit.private.langgraph.node_path import current_namespace
from tests.runtime.checkpoints.shapes import chain, on


def test_each_pause_of_a_task_has_its_own_id_and_takes_only_its_own_answer():
    graph = chain(kit.checkpointer("t.db"), ("ask", lambda state: {"value": [interrupt(n) for n in range(3)]}))
    state, ids = graph.invoke({"left": 1}, on()), []
    for answer in "abc":
        for old in ids:
            assert graph.invoke(Command(resume={old: "late"}), on())["__interrupt__"] == state["__interrupt__"]
        ids.append(state["__interrupt__"][0].id)
        state = graph.invoke(Command(resume={ids[-1]: answer}), on())
    assert state["value"] == list("abc")


def test_a_subgraph_that_remembers_drops_the_task_ids_above_it():
    inner = chain(True, ("look", lambda state: {"value": current_namespace()}))
    assert chain(InMemorySaver(), ("outer", inner)).invoke({"left": 1}, on())["value"].startswith("outer|look:")


def test_the_run_of_a_task_is_known_by_its_name_and_path():
    class Watcher(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name=None, metadata=None, **run):
            found.extend([name] * is_task_run(name, metadata))

    found, job = [], task(name="job")(lambda: 1)
    chain(None, ("outer", lambda state: {"value": job().result()})).invoke({"left": 1}, {"callbacks": [Watcher()]})
    assert found == ["job"]
