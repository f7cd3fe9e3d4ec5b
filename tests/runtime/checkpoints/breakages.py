"""Graphs of many shapes, each broken at every point in turn and then finished as an operator would."""

import asyncio
import itertools
import os
import signal
import time
import uuid
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

import kit
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import State, chain, texts


class Trial:
    """One thread. Its `fails_at`-th piece of work raises, and its effects go to a file that outlives a kill."""

    current = None

    def __init__(self, threads, fails_at=None):
        self.threads, self.fails_at, self.pieces = threads, fails_at, itertools.count()
        self.id = uuid.uuid4().hex
        self.effects = Path(self.id)
        self.effects.touch()
        Trial.current = self

    def finish(self):
        threads = self.threads
        known = threads.saver.index.summaries(self.id)
        thread = threads.get(self.id) if known else threads.run({"messages": ["go"]}, self.id)
        for _ in range(20):
            if thread.status == "done":
                return texts(thread.values), sorted(self.effects.read_text().split())
            thread = self._answer(thread.waiting[-1]) if thread.waiting else threads.resume(self.id)
        raise AssertionError(f"Stuck: {thread}")

    def _answer(self, request):
        if request.kind == "question":
            return self.threads.answer(self.id, f"answer to {request.value}", request.id)
        if request.kind in ("approval", "review"):
            return self.threads.approve(self.id, request.id)
        name = request.value["args"]["name"]
        outcome = {"result": name} if name in self.effects.read_text().split() else {"retry": True}
        return self.threads.settle(self.id, outcome, request.id)

    def is_killed_at(self, write):
        saver, writes = self.threads.saver, itertools.count()
        if (child := os.fork()) == 0:
            execute = saver.execute
            saver.execute = lambda *given: execute(*given) if next(writes) < write else signal.raise_signal(9)
            try:
                self.finish()
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        while saver.presence.is_running(self.id):
            time.sleep(0.001)
        return os.WIFSIGNALED(status)


def break_everywhere(shape, location):
    """Each broken run must end as an unbroken one does. Returns how many were killed and how many failed."""
    threads = Threads(SHAPES[shape](kit.checkpointer(location)))
    expected = Trial(threads).finish()
    for kills in itertools.count():
        if not (trial := Trial(threads)).is_killed_at(kills):
            break
        if kills % 2:
            threads.saver.prune([trial.id])
        assert (found := trial.finish()) == expected, (f"killed at write {kills}", found, expected)
    for failures in itertools.count():
        try:
            (trial := Trial(threads, failures)).finish()
            break
        except ConnectionError:
            assert (found := trial.finish()) == expected, (f"failed at piece {failures}", found, expected)
    return kills, failures


def work(result=None):
    if next(Trial.current.pieces) == Trial.current.fails_at:
        raise ConnectionError("The model is down.")
    return result


def act(name: str):
    """Do something for real."""
    with Trial.current.effects.open("a") as file:
        print(name, file=file)
    return name


send, bill = kit.tool(act, name="send", approve=True), kit.tool(act, name="bill", once=True)


def said(*things):
    return {"messages": [("ai", work(" ".join(map(str, things))))]}


def say(name):
    return name, lambda state: said(name)


def fan_out(saver):
    builder = StateGraph(State).add_node(*say("plan")).add_node(*say("join"), defer=True)
    builder.add_node("each", lambda state: said(send(name=state["value"]))).add_edge("each", "join")
    builder.add_conditional_edges(START, lambda state: work("plan"))
    builder.add_conditional_edges("plan", lambda state: work([Send("each", {"value": name}) for name in "ab"]))
    return builder.compile(checkpointer=saver)


def many_pauses(saver):
    builder = StateGraph(State).add_node("quiet", lambda state: interrupt("aside") and None).add_node(*say("join"))
    builder.add_node("loud", lambda state: said(bill(name="a"), work(interrupt("1")), interrupt("2"), send(name="b")))
    builder.add_edge(START, "quiet").add_edge(START, "loud").add_edge(["quiet", "loud"], "join")
    return builder.compile(checkpointer=saver)


def commands(saver):
    inner = chain(
        None,
        ("ask", lambda state: said(work(interrupt("1")), interrupt("2"))),
        ("leave", lambda state: Command(graph=Command.PARENT, goto="last", update=said(*texts(state), bill(name="a")))),
    )
    builder = StateGraph(State).add_node("first", lambda state: Command(goto="inner", update=said("first")))
    return builder.add_node("inner", inner).add_node(*say("last")).add_edge(START, "first").compile(checkpointer=saver)


def looped_subgraph(saver, remembers=None):
    inner = chain(remembers, ("mail", lambda state: said(send(name=state["value"]))), say("mailed"))

    def call(state):
        return said(*texts(inner.invoke({"value": work(f"turn-{state['count']}")}))) | {"count": 1}

    builder = StateGraph(State).add_node(call).add_edge(START, "call")
    builder.add_conditional_edges("call", lambda state: work("call" if state["count"] < 2 else END))
    return builder.compile(checkpointer=saver)


def functional(saver):
    charge = task(name="charge")(lambda name: work(bill(name=name)))
    consult = task(name="consult")(lambda: [send(name="c"), work(interrupt("1")), interrupt("2")])

    @entrypoint(checkpointer=saver)
    def graph(inputs):
        charged = [future.result() for future in [charge(name) for name in "ab"]]
        return {"messages": [AIMessage(work(str([*charged, *consult().result(), interrupt("3")])))]}

    return graph


def breakpoints(saver):
    mail = ("mail", lambda state: said(send(name="a")))
    return chain(saver, say("first"), mail, say("last"), interrupt_before=["mail"], interrupt_after=["mail"])


def error_handler(saver):
    def handle(state):
        return Command(goto="last", update=said(interrupt("1"), send(name="a")))

    builder = StateGraph(State).add_node("broken", lambda state: 1 / 0, error_handler=handle).add_node(*say("last"))
    return builder.add_edge(START, "broken").compile(checkpointer=saver)


def asynchronous(saver):
    async def ask(state):
        return said(interrupt("1"))

    async def slow(state):
        await asyncio.sleep(0.002)
        return said(bill(name="a"))

    async def route(state):
        return work("last")

    builder = StateGraph(State).add_node(ask).add_node(slow).add_node(*say("last")).add_conditional_edges("ask", route)
    return builder.add_edge(START, "ask").add_edge(START, "slow").compile(checkpointer=saver)


def agent(saver):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *_, **options):
            calls = [{"name": tool, "args": {"name": f"by-{tool}"}, "id": tool} for tool in ("send", "bill")]
            reply = AIMessage(work("done"), tool_calls=calls if len(messages) == 1 else [])
            return ChatResult(generations=[ChatGeneration(message=reply)])

    review = HumanInTheLoopMiddleware({"bill": True})
    return create_agent(Model(messages=iter(())), [send, bill], middleware=[review], checkpointer=saver)


SHAPES = {
    shape.__name__: shape
    for shape in (
        fan_out,
        many_pauses,
        commands,
        looped_subgraph,
        functional,
        breakpoints,
        error_handler,
        asynchronous,
        agent,
    )
} | {"remembering_subgraph": lambda saver: looped_subgraph(saver, True)}
