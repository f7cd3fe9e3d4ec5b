"""Whatever stops a thread, and wherever, it goes on to the result of an unbroken run."""

import asyncio
import contextlib

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Interrupt, interrupt

import kit
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.breakages import SHAPES
from tests.runtime.checkpoints.shapes import State, ask, chain, on, python, texts
from tests.shapes import after_an_outage


def test_kills_lose_no_step_and_repeat_no_effect(location):
    code = """
        from benchmarks.crashes import crash
        totals = crash(12, sys.argv[1], Path.cwd())
        print([totals[name] for name in ("kills", "lost steps", "lost effects", "repeated effects")])
    """
    assert python(code, location) == "[12, 0, 0, 0]"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_kill_at_each_write_and_a_failure_in_each_piece_of_work_change_no_result(shape, location):
    code = """
        from tests.runtime.checkpoints.breakages import break_everywhere
        print(*break_everywhere(*sys.argv[1:]))
    """
    kills, failures = map(int, python(code, shape, location).split())
    assert kills > 10 and failures > 1


def say(name):
    return name, lambda state: {"messages": [("ai", name)], "count": 1}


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
    threads.prune(["t"])
    assert threads.get("t").next == ("ask",)
    assert threads.answer("t", "yes").status == "done"


@pytest.mark.parametrize("in_subgraph", [False, True])
@pytest.mark.parametrize("kept_by", ["itself", "prune", "fork"])
def test_a_question_that_was_answered_before_a_failure_takes_no_second_answer(saver, in_subgraph, kept_by):
    between = after_an_outage(lambda answer: answer)
    node = ("two", lambda state: {"value": [between(interrupt("Draft?")), interrupt("Send?")]})
    threads = Threads(chain(saver, ("inner", chain(None, node)) if in_subgraph else node))
    threads.run({"left": 1}, "t")
    with pytest.raises(ConnectionError):
        threads.approve("t")
    name = threads.fork("t").id if kept_by == "fork" else threads.prune(["t"])[0] if kept_by == "prune" else "t"
    with pytest.raises(kit.KitError, match="not waiting"):
        threads.approve(name)
    assert [request.value for request in threads.resume(name).waiting] == ["Send?"]
    assert threads.reject(name).values["value"] == [True, False]


@pytest.mark.parametrize("in_subgraph", [False, True])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("first", ["bare", "addressed"])
@pytest.mark.parametrize("then", ["nothing", "addressed", "bare"])
def test_going_on_after_the_first_answer_never_answers_the_second_pause(saver, in_subgraph, fails, first, then):
    between = after_an_outage(lambda answer: answer) if fails else lambda answer: answer
    node = ("two", lambda state: {"value": [between(interrupt("Draft?")), interrupt("Send?")]})
    graph = chain(saver, ("inner", chain(None, node)) if in_subgraph else node)
    [pause] = graph.invoke({"left": 1}, on())["__interrupt__"]
    sent = {"nothing": None, "bare": Command(resume=True), "addressed": Command(resume={pause.id: True})}
    with contextlib.suppress(ConnectionError):
        graph.invoke(sent[first], on())
    if fails or then != "bare":  # Otherwise the second pause is on show, and a bare answer is meant for it.
        assert [pause.value for pause in graph.invoke(sent[then], on())["__interrupt__"]] == ["Send?"]
    assert graph.invoke(Command(resume="no"), on())["value"] == [True, "no"]


@pytest.mark.skipif(not hasattr(Interrupt, "response_schema"), reason="this LangGraph has no typed answers")
def test_a_question_stays_open_after_an_answer_of_the_wrong_type(saver):
    threads = Threads(chain(saver, ("ask", lambda state: {"value": interrupt("How many?", response_schema=int)})))
    threads.run({"left": 1}, "t")
    with pytest.raises(ValueError, match="valid integer"):
        threads.answer("t", "some")
    assert threads.answer("t", 3).values["value"] == 3


def test_a_pause_in_an_error_handler_is_shown_and_answered(saver):
    builder = StateGraph(State).add_node("broken", lambda state: 1 / 0, error_handler=ask).add_edge(START, "broken")
    threads = Threads(builder.compile(checkpointer=saver))
    thread = threads.run({"left": 1}, "t")
    assert (thread.status, [request.value for request in thread.waiting]) == ("waiting", ["Well?"])
    assert texts(threads.answer("t", "skip it").values) == ["skip it"]


def test_a_task_whose_error_was_caught_does_not_fail_the_thread(saver):
    @entrypoint(checkpointer=saver)
    def graph(inputs):
        with contextlib.suppress(ZeroDivisionError):
            task(lambda: 1 / 0)().result()
        return interrupt("Well?")

    assert Threads(graph).run({}, "t").status == "waiting"


def remembering(saver):
    """Twice: a pause, a call of a subgraph that remembers, and another pause."""
    inner = chain(True, ("add", lambda state: {"messages": [("ai", str(state["left"]))]}))

    def call(state):
        interrupt("Before?")
        memory = texts(inner.invoke({"left": state["left"]}))
        interrupt("After?")
        return {"value": memory, "left": state["left"] - 1}

    builder = StateGraph(State).add_node(call).add_edge(START, "call")
    return builder.add_conditional_edges("call", lambda s: "call" if s["left"] else END).compile(checkpointer=saver)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_subgraph_that_remembers_takes_each_input_once_across_pauses(saver, durability):
    graph = remembering(saver)
    state = graph.invoke({"left": 2}, on(), durability=durability)
    while "__interrupt__" in state:
        state = graph.invoke(Command(resume=True), on(), durability=durability)
    assert state["value"] == ["2", "1"]


def test_it_does_so_in_an_evaluated_row_too():
    assert kit.GraphProgram(remembering(None), on_interrupt=lambda request: True)(left=2).value == ["2", "1"]
