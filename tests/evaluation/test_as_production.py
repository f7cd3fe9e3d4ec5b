"""A row runs as `invoke` would, and leaves everything as it was."""

import asyncio
import copy
import operator
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypedDict

import dspy
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send

import kit
from kit.bridge.outcome import outcome_of
from kit.testing import scripted_chat_model, scripted_lm
from tests.shapes import State, chain, exact, rows, two_steps


@dataclass
class Cart:
    items: list = field(default_factory=list)
    lock: object = None


class World(TypedDict, total=False):
    word: str
    cart: Cart
    tags: set
    log: Annotated[list, operator.add]


def random_node(rng, store, chat, depth):
    """One of the things that applications do in a node. Each logs what it saw."""
    predictor, key = dspy.Predict("word -> reply"), rng.choice("ab")

    def asks_dspy(state):
        result = predictor(word=state["word"])
        return {"log": [result.reply, result.get_lm_usage()]}

    def votes(state):
        return {"log": [chat.invoke(state["word"]).text for _ in range(3)]}

    def batches(state):
        items = [dspy.Example(word=word).with_inputs("word") for word in "xy"]
        return {"log": [each.reply for each in predictor.batch(items, disable_progress_bar=True)]}

    def edits_its_input(state):
        state["cart"].items.append(key), state["tags"].add(key)
        return {"log": [list(state["cart"].items), sorted(state["tags"])]}

    def edits_the_store(state, runtime):
        value = runtime.store.get(("notes",), key).value
        value["seen"].append(state["word"])
        runtime.store.put(("notes",), key, value)
        return {"log": [copy.deepcopy(value)]}

    def edits_without_putting(state):
        for item in store.search(("notes",)):
            item.value["seen"].append("touched")
        return {"log": [copy.deepcopy(store.get(("notes",), key).value)]}

    async def awaits(state):
        await store.aput(("notes",), "new", {"seen": [state["word"]]})
        return {"log": [(await predictor.acall(word=state["word"])).reply, len(await store.asearch(("notes",)))]}

    def commands(state):
        return Command(update={"word": state["word"] + key})

    def runs_tasks(state):
        return {"log": [future.result() for future in map(task(lambda n: n * state["word"]), range(3))]}

    plain = [asks_dspy, votes, batches, edits_its_input, edits_the_store, edits_without_putting, awaits, commands]
    return (
        random_graph(rng, store, chat, depth - 1) if depth and rng.random() < 0.2 else rng.choice([*plain, runs_tasks])
    )


def random_graph(rng, store, chat, depth):
    builder, names = StateGraph(World), [f"n{index}" for index in range(rng.randint(1, 4))]
    builder.add_sequence([(name, random_node(rng, store, chat, depth)) for name in names]).add_edge(START, names[0])
    builder.add_node("part", lambda state: {"log": [state]})
    sends, again = [Send("part", n) for n in range(rng.randrange(3))], rng.randrange(4)
    builder.add_conditional_edges(names[-1], lambda state: names[0] if 0 < len(state["log"]) < again else sends or END)
    return builder.compile(store=store if depth == 1 else None)


def world(seed):
    store, samples = InMemoryStore(), {}
    for key in "ab":
        store.put(("notes",), key, {"seen": [key]})

    def sample(prompt):
        """A simulated model at temperature 1: each time that it is asked the same, it answers anew."""
        samples[prompt.text] = samples.get(prompt.text, 0) + 1
        return f"sample {samples[prompt.text]}"

    chat = scripted_chat_model(sample, cache=True, name=f"sampler {seed}").bind(temperature=1)
    return random_graph(random.Random(seed), store, chat, 1), store


def contents(store):
    return copy.deepcopy({item.key: item.value for item in store.search(("notes",))})


@pytest.mark.parametrize("seed", range(40))
def test_a_row_ends_in_the_state_that_invoke_gives_and_changes_nothing(seed):
    inputs = [{"word": word, "cart": Cart([word]), "tags": {word}, "log": []} for word in ("left", "right")]
    examples, before = [dspy.Example(each).with_inputs(*each) for each in inputs], copy.deepcopy(inputs)
    model = scripted_lm(lambda prompt: {"reply": prompt.inputs["word"][::-1]}, cache=False)
    with dspy.context(lm=model, track_usage=bool(seed % 2)):
        expected = [asyncio.run(world(seed)[0].ainvoke(copy.deepcopy(each))) for each in inputs]
        graph, store = world(seed)
        stored = contents(store)
        for _ in range(2):  # The second time, replies are replayed.
            report = kit.evaluate(graph, lambda example, prediction: True, examples)
            assert [row.error or dict(row.prediction.items()) for row in report.rows] == expected
    assert inputs == before and contents(store) == stored


def test_each_trial_gets_its_own_inputs_even_beside_what_cannot_be_copied():
    class Counter(dspy.Module):
        def forward(self, items):
            items.append("more")
            return dspy.Prediction(count=len(items))

    def count(state):
        state["cart"].items.append("more")
        return {"count": len(state["cart"].items)}

    cases = [(Counter(), {"items": []}), (chain(count, state=dict), {"cart": Cart(lock=threading.Lock())})]
    for subject, inputs in cases:
        example = dspy.Example(inputs).with_inputs(*inputs)
        assert (
            kit.evaluate(subject, lambda example, prediction: prediction["count"] == 1, [example], trials=4).score == 1
        )


def test_usage_is_tracked_in_a_node_under_a_stock_optimizer_too(lm):
    predictor = dspy.Predict("question -> answer")
    graph = chain(("n", lambda state: {"answer": str(list(predictor(**state).get_lm_usage()))}))
    with dspy.context(track_usage=True):
        assert kit.GraphProgram(graph)(question="q").answer == graph.invoke({"question": "q"})["answer"]


def test_a_store_that_the_graph_was_not_compiled_with_is_guarded_and_the_metric_sees_its_rows_writes():
    store = InMemoryStore()
    graph = chain(("n", lambda state: store.put(("orders",), state["question"], {"paid": True})))

    def only_mine(example, prediction):
        return [item.key for item in store.search(("orders",))] == [example.question]

    assert kit.evaluate(graph, only_mine, rows(4)).score == 1 and not store.search(("orders",))


def test_what_a_subgraph_finished_does_not_count_once_its_caller_is_retried(lm):
    inner, failures = chain(("ask", kit.node(dspy.Predict("question -> answer")))), [ConnectionError()]

    def flaky(state):
        result = inner.invoke({"question": f"{len(failures)} left"})
        if failures:
            raise failures.pop()
        return result

    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(State).add_node(flaky, retry_policy=retry).add_edge(START, "flaky").compile()
    outcome = outcome_of(kit.GraphProgram(graph)(question="q"))
    assert [call.inputs for call in outcome.calls] == [{"question": "0 left"}] and outcome.path == [
        "flaky",
        "flaky/ask",
    ]


@tool
async def weather(city: str) -> str:
    """Look up the weather."""
    return "sunny"


@wrap_model_call
async def only_awaited(request, handler):
    return await handler(request)


@pytest.mark.parametrize("options", [{"tools": [weather]}, {"middleware": [only_awaited]}])
def test_an_agent_that_only_ainvoke_can_run_is_run_so(options):
    call = {"tool_calls": [{"name": "weather", "args": {"city": "Oslo"}}]}
    model = scripted_chat_model(lambda prompt: "sunny" if prompt.tool_results or "tools" not in options else call)
    examples = [dspy.Example(messages=[("user", "Weather?")]).with_inputs("messages")]
    report = kit.evaluate(
        create_agent(model, **options), lambda e, p: p.messages[-1].text == "sunny", examples, real_tools=["weather"]
    )
    assert (report.score, report.errors) == (1, 0)


def test_a_connection_that_is_bound_to_a_thread_stops_the_run_with_the_mend(lm):
    database, predictor = sqlite3.connect(":memory:"), dspy.Predict("question -> answer")
    graph = chain(("n", lambda state: predictor(**state).toDict() | {"topic": database.execute("select 1").fetchone()}))
    for run in (
        lambda: kit.evaluate(graph, exact, rows(3), workers=1),
        lambda: kit.compile(graph, exact, train=rows(6), workers=1),
    ):
        with pytest.raises(kit.KitError, match="check_same_thread=False"):
            run()


def test_a_compile_whose_every_row_crashes_gives_the_whole_cause(lm):
    cause = "The ledger is closed " + "for a long while " * 20 + "until Monday."

    def crash(state):
        raise RuntimeError(cause)

    graph = chain(("n", kit.node(dspy.Predict("question -> answer"))), crash)
    for splits in ({"test": rows(2, 10)}, {}):
        with pytest.raises(kit.KitError, match=cause):
            kit.compile(graph, exact, train=rows(6), optimizer="labeled", **splits)


def exits(state):
    sys.exit(0) if state["question"] == "word0" else None
    return {"answer": state["question"].upper()}


async def exits_awaited(state):
    return exits(state)


async def cancels_itself(state):
    if state["question"] == "word0":
        raise asyncio.CancelledError
    return exits(state)


@pytest.mark.parametrize("node", [exits, exits_awaited, cancels_itself])
def test_a_node_that_ends_the_process_fails_its_row_only(node):
    report = kit.evaluate(chain(node), exact, rows(4))
    assert (report.complete, report.score, report.errors) == (True, 0.75, 1)


def waits(state):
    threading.Event().wait() if state["question"] == "word0" else None
    return {"answer": state["question"].upper()}


def spins(state):
    while state["question"] == "word0":
        time.sleep(0.01)
    return waits(state)


async def awaits_for_ever(state):
    await asyncio.sleep(10**6 if state["question"] == "word0" else 0)
    return waits(state)


@pytest.mark.parametrize("node", [waits, spins, awaits_for_ever])
def test_a_row_that_never_returns_fails_at_its_timeout(node):
    report = kit.evaluate(chain(node), exact, rows(4), row_timeout=1.5, workers=1)
    assert (report.complete, report.score) == (True, 0.75)
    assert "row_timeout" in report.rows[0].error and report.rows[0].failed_at == node.__name__


def test_a_hung_row_cannot_outlast_a_cap_on_seconds_or_hold_up_the_exit():
    Path("hang.py").write_text("""
import threading, dspy, kit
from langgraph.graph import START, StateGraph
from tests.shapes import State, exact, rows

builder = StateGraph(State)
for name in "ab":  # In parallel, and so on the threads of a pool.
    builder.add_node(name, lambda state: threading.Event().wait()).add_edge(START, name)
report = kit.evaluate(builder.compile(), exact, rows(500), budget=kit.Budget(seconds=1))
print(report.complete, report.stopped)
""")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    finished = subprocess.run([sys.executable, "hang.py"], env=environment, capture_output=True, text=True, timeout=90)
    assert finished.stdout.startswith("False The budget of 1 seconds is used up"), finished.stderr


def test_rows_are_not_failed_behind_one_that_blocks_the_event_loop():
    release = threading.Event()

    async def blocks(state):
        release.wait()

    try:
        with pytest.raises(kit.KitError, match="blocked the event loop"):
            kit.evaluate(chain(blocks), exact, rows(2), row_timeout=0.2)
    finally:
        release.set()


def test_lm_answers_at_every_call_site_and_the_judge_keeps_its_own(lm):
    own, chat, predictor = scripted_lm({"answer": "own"}), scripted_chat_model("old"), dspy.Predict("topic -> answer")
    predictor.lm = own
    graph = chain(("ask", lambda state: {"topic": chat.invoke(state["question"]).text}), ("n", kit.node(predictor)))
    small = scripted_lm(lambda prompt: {"answer": "small"} if prompt.output_fields else "small", name="small")
    with dspy.context(lm=scripted_lm({"reason": "Fine.", "passed": True}, name="judge")):
        report = kit.evaluate(graph, kit.graders.judge("Anything."), rows(2), lm=small)
    assert report.rows[0].outputs == {"topic": "small", "answer": "small"} and not own.prompts
    assert (sorted(report.usage.by_model), report.judges) == (["judge", "small"], ["judge"])


@pytest.mark.parametrize("optimizer", ["race", "bootstrap"])
def test_under_lm_a_teacher_still_teaches(optimizer):
    student = scripted_lm(lambda p: dict.fromkeys(p.output_fields, next(iter(p.inputs.values()))), name="student")
    teacher = scripted_lm(
        lambda p: dict.fromkeys(p.output_fields, next(iter(p.inputs.values())).upper()), name="teacher"
    )
    result = kit.compile(
        two_steps(), exact, train=rows(12), test=rows(2, 20), lm=student, teacher_lm=teacher, optimizer=optimizer
    )
    assert list(result.after.usage.by_model) == ["student"] and result.usage.by_model["teacher"].calls


@pytest.mark.parametrize("awaited", [False, True])
def test_a_node_that_edits_and_reads_another_graphs_thread_leaves_the_real_one_alone(awaited):
    saver, thread = kit.checkpointer("threads.db"), {"configurable": {"thread_id": "helper"}}
    helper = chain(("echo", lambda state: {"topic": state["question"]}), checkpointer=saver)

    def consult(state):
        helper.invoke(state, thread)
        edit = {"answer": state["question"].upper()}
        asyncio.run(helper.aupdate_state(thread, edit)) if awaited else helper.update_state(thread, edit)
        assert len(list(helper.get_state_history(thread))) == 4
        return (asyncio.run(helper.aget_state(thread)) if awaited else helper.get_state(thread)).values

    assert kit.evaluate(chain(consult), exact, rows(2)).score == 1
    assert not list(saver.list(None))
