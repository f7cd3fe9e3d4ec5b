"""Whatever stops a thread, and wherever, it goes on to the result of an unbroken run."""

import asyncio

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import State, ask, chain, on, python, texts


def test_kills_lose_no_step_and_repeat_no_effect(location):
    code = """
        from benchmarks.crashes import crash
        totals = crash(12, sys.argv[1], Path.cwd())
        print([totals[name] for name in ("kills", "lost steps", "lost effects", "repeated effects")])
    """
    assert python(code, location) == "[12, 0, 0, 0]"


def test_a_kill_at_each_write_in_turn_loses_and_repeats_nothing(location):
    code = """
        import itertools, signal
        from collections import Counter
        from benchmarks import crashes

        crashes.ROUNDS, totals, saver = 1, Counter(), kit.checkpointer(sys.argv[1])
        saver.setup()
        execute = saver.execute

        def die_at(last):
            writes = itertools.count()
            return lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == last else execute(*given)

        for last in itertools.count():
            world = crashes.World(Path(name := f"thread-{last}"))
            threads = crashes.Threads(crashes.build(world).compile(checkpointer=saver))
            saver.execute = die_at(last)
            if not crashes.was_killed(threads, name, world, None):
                break
            saver.execute = execute
            crashes.finish(threads, name, world)
            totals += crashes.audit(threads, name, world)
        print(last > 20, [totals[name] for name in ("lost steps", "lost effects", "repeated effects")])
    """
    assert python(code, location) == "True [0, 0, 0]"


def say(name):
    return name, lambda state: {"messages": [("ai", name)], "count": 1}


def after_an_outage(work):
    outages = [ConnectionError("The model is down.")]

    def fail_once(state):
        if outages:
            raise outages.pop()
        return work(state)

    return fail_once


def routed(saver, route, **options):
    builder = StateGraph(State).add_node(*say("first"), **options).add_node(*say("second")).add_edge(START, "first")
    return builder.add_conditional_edges("first", route).compile(checkpointer=saver)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("in_subgraph", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_router_that_failed_is_asked_again(saver, durability, in_subgraph, is_async):
    route = after_an_outage(lambda state: "second")
    graph = chain(saver, ("inner", routed(None, route))) if in_subgraph else routed(saver, route)

    def run(inputs):
        if is_async:
            return asyncio.run(graph.ainvoke(inputs, on(), durability=durability))
        return graph.invoke(inputs, on(), durability=durability)

    with pytest.raises(ConnectionError):
        run({"left": 1})
    assert Threads(graph).get("t").status == "failed"
    for state in (run(None), graph.get_state(on()).values):
        assert (texts(state), state["count"]) == (["first", "second"], 2)


def test_a_router_that_failed_after_a_pause_keeps_its_answer(saver):
    go = after_an_outage(lambda answer: answer)
    threads = Threads(routed(saver, lambda state: go(interrupt("Where to?"))))
    threads.run({"left": 1}, "t")
    with pytest.raises(ConnectionError):
        threads.answer("t", "second")
    assert texts(threads.resume("t").values) == ["first", "second"]


def test_a_handled_failure_is_stored_as_the_run_saw_it(saver):
    graph = routed(saver, after_an_outage(lambda state: "second"), error_handler=say("handled")[1])
    seen = graph.invoke({"left": 1}, on())
    assert "handled" in texts(seen)
    assert graph.get_state(on()).values == seen


def test_an_error_that_its_node_got_past_does_not_hide_a_pause_beside_it(saver):
    builder = StateGraph(State).add_node(ask).add_node("shaky", after_an_outage(say("shaky")[1]))
    threads = Threads(builder.add_edge(START, "ask").add_edge(START, "shaky").compile(checkpointer=saver))
    with pytest.raises(ConnectionError):
        threads.run({"left": 1}, "t")
    thread = threads.resume("t")
    assert (thread.status, thread.error, [request.node for request in thread.waiting]) == ("waiting", None, ["ask"])
    assert threads.answer("t", "yes").status == "done"
