"""Each test fails by name when a LangGraph upgrade moves what a resume or a subagent's place relies on."""

import inspect

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.pregel import _algo
from langgraph.pregel._loop import PregelLoop
from langgraph.types import interrupt

from kit.private.langgraph.graphs import is_task_run
from kit.private.langgraph.node_path import current_namespace
from tests.runtime.checkpoints.shapes import chain, on


def test_a_scratchpad_is_made_from_these_arguments():
    names = ["parent_scratchpad", "pending_writes", "task_id", "task_checkpoint_ns", "resume_map", "step", "stop"]
    assert list(inspect.signature(_algo._scratchpad).parameters) == names


def test_the_id_of_a_first_pause_comes_from_its_namespace():
    graph = chain(InMemorySaver(), ("ask", lambda state: interrupt(current_namespace())))
    [pause] = graph.invoke({"left": 1}, on())["__interrupt__"]
    assert pause.id == _algo._interrupt_id(pause.value, 0)


def test_a_loop_knows_whether_it_loaded_the_latest_checkpoint():
    assert PregelLoop._loaded_latest is False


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
