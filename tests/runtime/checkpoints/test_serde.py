import collections
import datetime
import decimal
import math
import pickle
import re
import threading
import uuid
from pathlib import Path

import dspy
import numpy
import ormsgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from pydantic import BaseModel, HttpUrl, SecretStr

from kit.runtime.checkpoints import StorageError, Unstorable, serializer
from tests.runtime.checkpoints.shapes import Animal, Box, Colour, Dog, Pair, State, Walk, chain, on, python

DOG = Dog(Name="Rex", collar={"size": (1, 2)})


class Link(BaseModel):
    url: HttpUrl


VALUES = [
    dspy.Prediction(answer="yes", dog=DOG, history=dspy.History(messages=[{"q": dspy.Prediction(a=1)}])),
    dspy.Example(question="why", answer={1, 2}).with_inputs("question"),
    dspy.Image("data:image/png;base64,AAAA"),
    dspy.ToolCalls.from_dict_list([{"name": "search", "args": {"query": "x"}}]),
    Box[Animal](content=DOG).content,
    Walk(DOG),
    Pair(DOG, {(1, 2): frozenset({Colour.RED})}),
    Link(url="https://example.com/a"),
    Send("node", {"dog": DOG}),
    AIMessage("hi", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "1"}], custom=1),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[DOG]),
    {Colour.RED: 1, uuid.UUID(int=1): 2, datetime.date.min: 3, Pair(1, 2): 4, None: 5},
    collections.deque([DOG], maxlen=3),
    [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), datetime.date.min, datetime.time(1), datetime.timedelta(1)],
    [uuid.UUID(int=5), decimal.Decimal("1.10"), Path("a/b"), re.compile("a+"), SecretStr("s"), b"\0"],
]


def round_trip(value):
    return serializer().loads_typed(serializer().dumps_typed(value))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_come_back_as_they_were(value):
    back = round_trip(value)
    assert back == value
    assert type(back) is type(value)
    assert not isinstance(value, dict) or list(map(type, back)) == list(map(type, value))


def test_what_equality_overlooks_also_comes_back():
    assert list(round_trip(VALUES[1]).inputs().keys()) == ["question"]
    assert round_trip(dspy.Prediction.from_completions({"a": [1, 2]})).completions.a == [1, 2]
    assert round_trip(Box[Animal](content=DOG)) == Box[Animal](content=DOG)
    assert round_trip(collections.defaultdict(int))["new"] == 0
    assert round_trip({(text := AIMessage("hi").text): text}) == {"hi": "hi"}
    assert round_trip([numpy.arange(3), numpy.float32(0.5)])[0].tolist() == [0, 1, 2]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary() | st.floats(allow_nan=False),
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text() | st.integers(0, 9) | st.dates() | st.just(Colour.RED), inner)
            | st.builds(dspy.Prediction, answer=inner)
            | st.builds(Box, content=inner)
            | st.builds(Pair, inner, inner)
        ),
        max_leaves=8,
    )
)
def test_any_nesting_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_new_process_in_strict_mode_gets_the_same_types(saver, location):
    chain(saver, ("write", lambda state: {"value": [*VALUES[:3], Walk(DOG)]})).invoke({"count": 1}, on())
    code = """
        value = chain(kit.checkpointer(sys.argv[1]), ("write", print)).get_state(on()).values["value"]
        print([type(item).__name__ for item in (*value, value[0].history, value[3].animal.collar)], value[0].dog.name)
    """
    seen = python(code, location, LANGGRAPH_STRICT_MSGPACK="true")
    assert seen == "['Prediction', 'Example', 'Image', 'Walk', 'History', 'Collar'] Rex!"


def test_a_class_from_a_script_is_found_once_that_script_is_imported():
    stored = ormsgpack.packb(ormsgpack.Ext(5, ormsgpack.packb(["__main__", "Dog.Collar", {"size": 1}, ["size"]])))
    assert type(serializer().loads_typed(("msgpack", stored))) is Dog.Collar


@pytest.mark.parametrize("value", ["a\0b", math.inf, 1e20, Colour.RED, 2**63 - 1, None])
def test_scalars_survive_either_database(saver, value):
    graph = chain(saver, ("write", lambda state: {"value": value}), ("wait", lambda state: {}))
    graph.invoke({"count": 1}, on())
    assert repr(graph.get_state(on()).values["value"]) == repr(value)


def test_stock_and_kit_serializers_read_each_other():
    stock = JsonPlusSerializer(allowed_msgpack_modules=True)
    plain = [AIMessage("hi", id="1"), Dog.Collar(size=(1, 2)).size[0], {1}, Link(url="https://example.com")]
    assert stock.loads_typed(serializer().dumps_typed([*plain, VALUES[2], dspy.Prediction(a=1)])) == [
        *plain,
        VALUES[2],
        dspy.Prediction(a=1),
    ]
    assert serializer().loads_typed(stock.dumps_typed([*plain[:3], Box(content=1)])) == [*plain[:3], Box(content=1)]


@pytest.mark.parametrize("code", range(6))
@pytest.mark.parametrize("target", [("os", "mkdir"), ("io", "FileIO"), ("tripwire", "Anything")])
def test_stored_data_calls_and_imports_nothing(code, target, tmp_path, monkeypatch):
    (tmp_path / "tripwire.py").write_text("open('touched', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    payload = {1: ["touched", "w"], 2: {"file": "touched", "mode": "w"}}.get(code, "touched")
    stored = ormsgpack.packb(ormsgpack.Ext(code, ormsgpack.packb([*target, payload, "__call__"])))
    with pytest.raises(StorageError, match=target[1]):
        serializer().loads_typed(("msgpack", stored))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("stored", [("pickle", pickle.dumps(1)), ("msgpack", b"\xc1")])
def test_pickles_and_damaged_values_are_refused(stored):
    with pytest.raises(StorageError):
        serializer().loads_typed(stored)


@pytest.mark.parametrize(
    "loop", [dspy.Prediction(), {}, collections.OrderedDict()], ids=["prediction", "dict", "ordered"]
)
def test_a_value_that_contains_itself_is_refused(loop):
    loop["inner"] = loop
    with pytest.raises(Unstorable, match="contains itself"):
        round_trip(loop)


@pytest.mark.parametrize("durability", [None, "async"])
@pytest.mark.parametrize("sent", [False, True])
def test_an_unstorable_value_names_its_node_and_key(saver, durability, sent):
    builder = StateGraph(State).add_node("connect", lambda state: {"count": 1, "value": [threading.Lock()]})
    builder.add_conditional_edges(START, lambda state: Send("connect", {}) if sent else "connect")
    graph = builder.compile(checkpointer=saver)
    with pytest.raises(Unstorable, match=r"key 'value', written by node 'connect': a _thread.lock"):
        graph.invoke({"count": 1}, on(), durability=durability)
    assert graph.get_state(on()).next == ("connect",)


def test_an_unstorable_value_names_its_key_when_saving_only_at_exit(saver):
    graph = chain(saver, ("connect", lambda state: {"value": threading.Lock()}), ("wait", lambda state: {}))
    with pytest.raises(Unstorable, match="key 'value'"):
        graph.invoke({"count": 1}, on(), durability="exit")


def test_an_unstorable_input_names_its_key(saver):
    with pytest.raises(Unstorable, match="key 'value'"):
        chain(saver, ("wait", lambda state: {})).invoke({"value": object()}, on())
