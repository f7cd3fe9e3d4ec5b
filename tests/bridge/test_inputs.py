import dataclasses
import datetime
import enum
import operator
import random
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import dspy
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel, field_validator

import kit
from kit.bridge.cells import cell
from kit.bridge.inputs import typed_example, typed_inputs
from kit.evaluation.export import append_rows, write_rows

Size = enum.Enum("Size", "SMALL LARGE")


class Customer(BaseModel):
    name: str
    since: datetime.date


def graph_of(state):
    return StateGraph(state).add_node("idle", lambda state: {}).add_edge(START, "idle").compile()


def one_key(annotation):
    return graph_of(TypedDict("State", {"x": annotation}))


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (int, " 21", 21),
        (int, "007", 7),
        (int, "21.0", 21),
        (int, "\N{MINUS SIGN}3", -3),
        (float, "21", 21),
        (float, "1e-3", 0.001),
        (float, "(3.25)", -3.25),
        (float, "$1,250.50", 1250.5),
        (int, "1,250", 1250),
        (int, "1\u00a0250", 1250),
        (int, "\uff12\uff11", 21),
        (datetime.date, "31 Jan 2025", datetime.date(2025, 1, 31)),
        (datetime.date, "2025/01/31", datetime.date(2025, 1, 31)),
        (bool, "False", False),
        (bool, "TRUE", True),
        (bool, "no", False),
        (bool, "0", False),
        (list[str], '["a", "7"]', ["a", "7"]),
        (list[str], "['a', 'b']", ["a", "b"]),
        (list[str], "", []),
        (Annotated[list[int], operator.add], "[1]", [1]),
        (Annotated[list[str], lambda old, new: [*old, new]], "one more", "one more"),
        (dict[str, Any], '{"a": null}', {"a": None}),
        (set[int], "[1, 2]", {1, 2}),
        (tuple[int, int], "(1, 2)", (1, 2)),
        (int | None, "", None),
        (str | None, "", None),
        (str | None, "None", "None"),
        (str, "", ""),
        (str, "007", "007"),
        (str, "[1]", "[1]"),
        (Any, "21", "21"),
        (int | str, "007", "007"),
        (str | list[str], '["a"]', ["a"]),
        (Literal[1, 2], "2", 2),
        (Literal["1", "2"], "2", "2"),
        (Size, "large", Size.LARGE),
        (Size, "1", Size.SMALL),
        (Decimal, "0.10", Decimal("0.10")),
        (datetime.date, "2025-01-31", datetime.date(2025, 1, 31)),
        (Customer, '{"name": "Ada", "since": "2025-01-31"}', Customer(name="Ada", since="2025-01-31")),
        (dspy.Image, "cat.png", "cat.png"),
    ],
    ids=lambda value: str(value).partition(" at 0x")[0],
)
def test_a_cell_becomes_its_declared_type_once(annotation, text, value):
    graph = one_key(annotation)
    typed = typed_inputs(graph, {"x": cell(text)})
    assert (typed["x"], type(typed["x"])) == (value, type(value))
    assert typed_inputs(graph, typed) == typed


@pytest.mark.parametrize(
    ("annotation", "text", "mend"),
    [
        (int, "many", "whole number"),
        (int, "1.000", "whole number"),
        (int, "2.5", "whole number"),
        (int, "", "is empty"),
        (float, "1,5", "1234.5"),
        (float, "1,250", "1234.5"),
        (bool, "maybe", "true or false"),
        (list[str], "a, b", "as JSON"),
        (datetime.date, "01/02/2025", "2025-01-31"),
        (datetime.datetime, "45292", "2025-01-31"),
        (Size, "huge", "one of 1, 2"),
        (Customer, '{"name": "Ada"}', "since: Field required"),
    ],
    ids=lambda value: str(value).partition(" at 0x")[0],
)
def test_a_cell_that_does_not_fit_is_refused_by_name(annotation, text, mend):
    with pytest.raises(kit.KitError) as raised:
        typed_inputs(one_key(annotation), {"x": cell(text)})
    assert all(part in str(raised.value) for part in ("'x'", text, mend))


def test_text_that_came_from_no_table_stays_where_text_fits():
    assert typed_inputs(one_key(str | None), {"x": ""}) == {"x": ""}
    assert typed_inputs(one_key(str | list[str]), {"x": "[1]"}) == {"x": "[1]"}


def test_every_kind_of_state_and_module_declares_types():
    class Keys(TypedDict):
        price: int
        count: NotRequired[int]

    @dataclasses.dataclass
    class Data:
        price: int
        count: int = 1

    class Model(BaseModel):
        price: int
        count: int = 1

    class Module(dspy.Module):
        def forward(self, price: int, count: int = 1): ...

    @entrypoint()
    def functional(order: Keys): ...

    for subject in (*map(graph_of, (Keys, Data, Model)), kit.GraphProgram(graph_of(Keys)), Module(), functional):
        assert typed_inputs(subject, {"price": "21", "count": cell("")}) == {"price": 21}
    assert typed_inputs(dspy.ChainOfThought("vip: bool, id -> reply"), {"vip": "no", "id": "1"}) == {
        "vip": False,
        "id": "1",
    }


def test_a_state_with_its_own_validator_gets_the_text():
    class Tagged(BaseModel):
        tags: list[str]

        @field_validator("tags", mode="before")
        @classmethod
        def split(cls, tags):
            return tags.split(",")

    assert typed_inputs(graph_of(Tagged), {"tags": "a,b"}) == {"tags": "a,b"}


def test_a_csv_file_gives_the_examples_that_jsonl_gives():
    class Order(TypedDict):
        code: str
        price: float
        vip: bool
        items: list[str]
        note: str | None
        customer: Customer
        total: int
        rush: bool | None

    draw = random.Random(0)
    rows = [
        {
            "code": draw.choice(["007", "true", "[1]", "=1"]),
            "price": draw.choice([21, -0.5, 1e21]),
            "vip": draw.random() < 0.5,
            "items": draw.sample(["a,b", "7", 'é"'], draw.randrange(3)),
            "note": draw.choice([None, "null", "1"]),
            "customer": {"name": "Ada", "since": "2025-01-31"},
            "total": draw.randrange(-5, 10**20),
            "rush": draw.choice([None, True, False]),
        }
        for _ in range(40)
    ]
    graph, read = graph_of(Order), []
    for name in ("rows.csv", "rows.jsonl"):
        write_rows(name, rows)
        examples = kit.examples(name, inputs=list(rows[0])[:6])
        read.append([repr(typed_example(graph, example)) for example in examples])
    assert read[0] == read[1]
    assert typed_example(graph, examples[0].copy(total="It is 5").with_inputs("code")).total == "It is 5"


class OwnMessages(TypedDict):
    messages: list[AnyMessage]


CHATS = {
    "reducer": lambda: graph_of(MessagesState),
    "no reducer": lambda: graph_of(OwnMessages),
    "agent": lambda: create_agent(GenericFakeChatModel(messages=iter(["Hello"]))),
}


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("column", ["messages", "question"])
@pytest.mark.parametrize("text", ["Hi", '{"order": 7}', "[1, 2]", "[urgent] help"])
def test_one_text_column_is_the_users_message(chat, column, text):
    graph = CHATS[chat]()
    example = typed_example(graph, dspy.Example({column: cell(text)}).with_inputs(column))
    first = graph.invoke(typed_inputs(graph, dict(example.inputs())))["messages"][0]
    assert (first.type, first.content, example[column]) == ("human", text, text)


def test_a_column_is_no_message_beside_others_or_under_a_key_of_the_state():
    class State(MessagesState):
        topic: str

    assert typed_inputs(graph_of(State), {"topic": "a"}) == {"topic": "a"}
    assert typed_inputs(graph_of(State), {"topic": "a", "typo": "b"}) == {"topic": "a", "typo": "b"}


@pytest.mark.parametrize("name", ["hard.csv", "hard.jsonl"])
@pytest.mark.parametrize(
    "turns",
    [
        [("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye")],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        [
            HumanMessage("Find 7", name="ada"),
            AIMessage("", tool_calls=[{"name": "find", "args": {"order": 7}, "id": "1"}]),
            ToolMessage("Gone", tool_call_id="1", status="error"),
        ],
    ],
)
def test_a_conversation_comes_back_from_a_file_as_the_same_turns(name, turns):
    append_rows(name, [{"messages": turns}])
    (example,) = kit.examples(name, inputs="messages")
    assert typed_inputs(graph_of(MessagesState), dict(example.inputs())) == {"messages": turns}


def test_a_conversation_that_was_cut_off_is_refused():
    Path("cut.csv").write_text('messages\n"[{""role"": ""user"", ""cont"\n')
    with pytest.raises(kit.KitError, match="not valid JSON"):
        typed_inputs(graph_of(MessagesState), dict(kit.examples("cut.csv", inputs="messages")[0].inputs()))
