"""Each test names something private to LangGraph that durable tools rely on."""

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from kit.private.langgraph.tasks import current_task

THREAD = {"configurable": {"thread_id": "t"}}


def graph_of(node, saver):
    return StateGraph(dict).add_node("work", node).add_edge(START, "work").compile(checkpointer=saver)


def test_the_config_keys_of_a_task_and_its_resume_map():
    tasks, saver = [], InMemorySaver()
    graph = graph_of(lambda state: tasks.append(current_task()) or interrupt("?"), saver)
    (pause,) = graph.invoke({}, THREAD, durability="exit")["__interrupt__"]
    paused_at = graph.get_state(THREAD).config["configurable"]["checkpoint_id"]
    graph.invoke(Command(resume={pause.id: {"a": 1}}), THREAD)
    first, second = tasks
    assert (first.saver, first.thread_id, first.attempt, first.checkpoints) == (saver, "t", 1, {"": paused_at})
    assert (first.saves_only_at_exit, second.saves_only_at_exit) == (True, False)
    assert (first.answers, second.answers) == ({}, {pause.id: {"a": 1}})
    assert first.namespace == second.namespace and first.scratch is not second.scratch


def test_the_scratchpads_counters():
    used, inner = [], graph_of(lambda state: state, None)

    def work(state):
        with current_task().counting(used):
            inner.invoke({})
            interrupt("?")

    graph_of(work, InMemorySaver()).invoke({}, THREAD)
    assert used == ["subgraph_counter", "interrupt_counter"]
