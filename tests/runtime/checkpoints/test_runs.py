import asyncio
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

import kit
from kit.runtime.checkpoints import ProgramChanged, ThreadConflict
from tests.runtime.checkpoints.shapes import ask, chain, on, texts

DURABILITIES = [None, "async", "exit"]


class Gate:
    """A node that holds its first caller until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), 0

    def node(self, state):
        self.calls += 1
        number = self.calls
        if number == 1:
            self.reached.set()
            assert self.opened.wait(30)
        return {"count": 1, "messages": [("ai", f"call {number}")]}

    def while_held(self, first, second):
        with ThreadPoolExecutor() as pool:
            held = pool.submit(first)
            assert self.reached.wait(30)
            try:
                second()
            finally:
                self.opened.set()
            return held.result()


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("nested", [False, True])
def test_new_input_or_an_update_during_a_run_is_refused_and_leaves_no_trace(saver, location, durability, nested):
    gate = Gate()
    node = ("work", chain(None, gate.node)) if nested else gate.node
    graph, other = chain(saver, node), chain(kit.checkpointer(location), node)

    def intrude():
        for intruder in (graph, other):
            with pytest.raises(ThreadConflict, match="changed nothing"):
                intruder.invoke({"messages": ["second"]}, on(), durability=durability)
            with pytest.raises(ThreadConflict, match="changed nothing"):
                intruder.update_state(on(), {"count": 10})
            with pytest.raises(ThreadConflict, match="changed nothing"):
                asyncio.run(intruder.aupdate_state(on(), {"count": 10}))

    gate.while_held(lambda: graph.invoke({"messages": ["first"]}, on(), durability=durability), intrude)
    assert texts(other.invoke({"messages": ["second"]}, on())) == ["first", "call 1", "second", "call 2"]


def test_runs_that_retry_on_a_conflict_charge_and_speak_once_each(saver):
    charges = []
    charge = kit.tool(lambda who: charges.append(who), name="charge", once=True)
    graph = chain(saver, ("pay", lambda state: charge(state["value"]) or time.sleep(0.02)), ("end", lambda state: {}))

    def send(who):
        while True:
            with suppress(ThreadConflict):
                return graph.invoke({"messages": [who], "value": who}, on())
            time.sleep(0.01)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, "abcd"))
    assert sorted(charges) == sorted(texts(graph.get_state(on()).values)) == list("abcd")


def test_a_run_whose_thread_was_written_to_directly_is_refused(saver):
    gate = Gate()

    def write():
        saver.put(saver.get_tuple(on()).config, empty_checkpoint(), {"source": "loop", "step": 1}, {})

    with pytest.raises(ThreadConflict, match="'t' was changed by another run"):
        gate.while_held(lambda: chain(saver, gate.node).invoke({"left": 1}, on()), write)
    assert not saver.get_tuple(on()).checkpoint["channel_values"]


@pytest.mark.parametrize("durability", DURABILITIES)
def test_the_second_resumer_is_refused_before_its_node_runs(saver, location, durability):
    gate = Gate()

    def approved(state):
        interrupt("Go?")
        return gate.node(state)

    graph, other = chain(saver, approved), chain(kit.checkpointer(location), approved)
    graph.invoke({"left": 1}, on())

    def second():
        with pytest.raises(ThreadConflict, match="taken by another run"):
            other.invoke(Command(resume=True), on(), durability=durability)
        with pytest.raises(ThreadConflict, match="taken by another run"):
            asyncio.run(graph.ainvoke(Command(resume=True), on()))

    result = gate.while_held(lambda: graph.invoke(Command(resume=True), on(), durability=durability), second)
    assert (result["count"], gate.calls) == (1, 1)


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("remembers", [None, True])
def test_deliberate_forks_work_through_subgraphs(saver, durability, remembers):
    graph = chain(saver, ("hello", lambda state: {"messages": ["hello"]}), ("inner", chain(remembers, ask)))
    graph.invoke({"left": 1}, on())
    before = next(state for state in graph.get_state_history(on()) if state.next == ("inner",))
    graph.invoke(Command(resume="first"), on(), durability=durability)
    first = graph.get_state(on())
    graph.invoke(None, graph.update_state(before.config, {"messages": ["edited"]}, "hello"), durability=durability)
    assert texts(graph.invoke(Command(resume="second"), on(), durability=durability)) == ["hello", "edited", "second"]
    assert texts(graph.get_state(first.config).values) == ["hello", "first"]
    assert "__interrupt__" in graph.invoke(None, before.parent_config, durability=durability)


def test_a_bare_write_on_a_stale_parent_is_refused(saver):
    root = saver.put(on(checkpoint_ns=""), empty_checkpoint(), {"source": "loop"}, {})
    saver.put(root, empty_checkpoint(), {"source": "loop"}, {})
    with pytest.raises(ThreadConflict):
        saver.put(root, empty_checkpoint(), {"source": "loop"}, {})
    assert saver.put(root, empty_checkpoint(), {"source": "fork"}, {}) == saver.get_tuple(on()).config


def test_a_run_on_a_deleted_thread_is_refused(saver):
    gate = Gate()
    with pytest.raises(ThreadConflict):
        gate.while_held(lambda: chain(saver, gate.node).invoke({"left": 1}, on()), lambda: saver.delete_thread("t"))
    assert saver.get_tuple(on()) is None


def test_a_pause_can_be_answered_from_inside_the_loop_over_its_stream(saver):
    graph = chain(saver, ask)
    answered = [
        graph.invoke(Command(resume="sync"), on())
        for chunk in graph.stream({"left": 1}, on())
        if "__interrupt__" in chunk
    ]

    async def abandon_the_stream():
        async for _ in graph.astream({"left": 1}, on()):
            break
        return await graph.ainvoke(Command(resume="async"), on())

    assert texts(answered[0]) == ["sync"]
    assert texts(asyncio.run(abandon_the_stream())) == ["sync", "async"]


def test_a_failed_or_cancelled_run_frees_its_thread(saver):
    async def cancel():
        started = asyncio.Event()

        async def hang(state):
            started.set()
            await asyncio.Event().wait()

        run = asyncio.create_task(chain(saver, ("work", hang)).ainvoke(None, on()))
        await started.wait()
        run.cancel()
        await asyncio.wait([run])

    with pytest.raises(ZeroDivisionError):
        chain(saver, ("work", lambda state: 1 / 0)).invoke({"left": 1}, on())
    asyncio.run(cancel())
    assert chain(saver, ("work", lambda state: {"count": 1})).invoke(None, on())["count"] == 1


def test_one_saver_serves_threads_and_event_loops_at_once(saver):
    graph = chain(saver, ("work", lambda state: {"count": 1}))

    async def several(name):
        return await asyncio.gather(*(graph.ainvoke({"left": 1}, on(f"{name}-{n}")) for n in range(5)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: asyncio.run(several(n)) if n % 2 else graph.invoke({"left": 1}, on(n)), range(8)))
    assert [thread.status for thread in saver.index.summaries()] == ["done"] * 24
    assert graph.get_state(on(2)).values["count"] == 1


def test_the_functional_api_pauses_and_resumes(saver):
    calls = []

    @entrypoint(checkpointer=saver)
    def flow(number):
        return task(name="note")(lambda: calls.append(number))().result() or interrupt("Well?")

    flow.invoke(3, on())
    assert saver.index.summaries()[0].status == "waiting"
    assert (flow.invoke(Command(resume="yes"), on()), calls) == ("yes", [3])
    assert saver.index.summaries()[0].status == "done"


def test_a_change_of_program_is_said_once(saver):
    untuned = chain(saver, ask, ("again", ask), ("more", ask), ("last", ask))
    first, second = (untuned.with_config(metadata={"kit_program": name}) for name in ("aaa", "bbb"))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", ProgramChanged)
        first.invoke({"left": 1}, on())
        for graph in (first, second, second, untuned):
            graph.invoke(Command(resume=True), on())
    assert [str(warning.message) for warning in said if warning.category is ProgramChanged] == [
        "Thread 't' last ran with program aaa and goes on with program bbb.",
        "Thread 't' last ran with program bbb and goes on with the untuned graph.",
    ]


def test_an_evaluation_row_does_not_touch_the_graphs_file(tmp_path):
    graph = chain(kit.checkpointer(tmp_path / "own" / "threads.db"), ("work", lambda state: {"count": 1}))
    assert kit.GraphProgram(graph)(left=1).count == 1
    assert not (tmp_path / "own").exists()
