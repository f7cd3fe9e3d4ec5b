from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest

from kit.mini.durable import VirtualClock
from kit.mini.graph import START, StateGraph, interrupt
from kit.mini.modules import LM, ChainOfThought, Module, Predict, Reply, context
from kit.mini.tracing import MASK, Tracer, redact

KEY = "sk-" + "a1" * 12


class State(TypedDict):
    question: str
    answer: str


def one_node(node):
    return StateGraph(State).add_node("ask", node).add_edge(START, "ask").compile()


def test_unchanged_code_gives_a_tree_with_totals():
    clock = VirtualClock()
    reply = Reply("<reasoning>r</reasoning><answer>a</answer>", 100, 10)
    lm = LM("m", lambda messages: clock.sleep(2) or reply, price=(1, 10))
    think, tracer, untraced = ChainOfThought("question -> answer"), Tracer(clock.time), Module.__call__
    graph = one_node(lambda state: think(question=think(**state).answer))
    with context(lm=lm):
        with tracer.autolog():
            assert graph.invoke({"question": "q"})["answer"] == "a"
        graph.invoke({"question": "not traced"})
    [trace] = tracer.traces
    assert [span.name for span in trace.walk()] == ["Graph", "ask", *["ChainOfThought", "Predict", "m"] * 2]
    assert trace.totals() == (2, 200, 20, pytest.approx(0.0004), 4)
    assert trace.render().splitlines()[4] == "        m [CHAT_MODEL] 2000.0 ms, 110 tokens, $0.000200"
    assert Module.__call__ is untraced


def test_an_error_is_recorded_and_a_pause_is_not_one():
    tracer = Tracer()
    with tracer.autolog():
        one_node(lambda state: interrupt("ok?")).invoke({})
        with pytest.raises(ZeroDivisionError):
            one_node(lambda state: 1 / 0).invoke({})
    assert [[bool(span.error) for span in trace.walk()] for trace in tracer.traces] == [[False] * 2, [True] * 2]


def test_threads_do_not_share_a_parent():
    tracer = Tracer()
    inner = tracer.trace(str)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tracer.trace(lambda n: inner(n)), range(50)))
    assert [[child.outputs for child in trace.children] for trace in tracer.traces] == [
        [trace.outputs] for trace in tracer.traces
    ]


def test_no_secret_reaches_a_span_and_the_program_still_gets_it():
    def fail():
        raise ValueError(f"Bad key {KEY}")

    tracer = Tracer()
    with tracer.autolog(), context(lm=LM("m", lambda messages: Reply(f"<answer>{KEY}</answer>"))):
        assert Predict("question -> answer")(question=f"Is {KEY} mine?").answer == KEY
        with pytest.raises(ValueError, match=KEY):
            tracer.trace(fail)()
    assert KEY not in repr(tracer.traces)


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"db": [{"Password": "x"}], "max_tokens": 5}, {"db": [{"Password": MASK}], "max_tokens": 5}),
        ('{"api_key": "two words"}', f'{{"api_key": {MASK}}}'),
        ("Authorization: Basic dXNlcg== next", f"Authorization: {MASK} next"),
        ("sent bearer abc.def.ghi", f"sent {MASK}"),
        ("Reset my password, task-force-leader-of-the-year", "Reset my password, task-force-leader-of-the-year"),
    ],
)
def test_redaction(value, masked):
    assert redact(value) == masked
