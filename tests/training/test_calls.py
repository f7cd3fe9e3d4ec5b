import json
from types import SimpleNamespace

import pytest
from dspy import lm15
from hypothesis import given
from hypothesis import strategies as st

from kit.models.local import trained_calls

FIELDS = {"text": {"type": "string"}, "count": {"type": "integer"}, "either": {"type": ["string", "number", "null"]}}
SCHEMA = {"type": "object", "properties": FIELDS | {"items": {"type": "array"}}, "required": ["text"]}
TEXT = st.text() | st.sampled_from(["2", "null", '"a"', '"', " a", "a\n::b", "a: b", "[1]", "NaN"])


@given(
    st.fixed_dictionaries(
        {"text": TEXT},
        optional={"count": st.integers(), "either": TEXT | st.integers() | st.none(), "items": st.lists(TEXT)},
    )
)
def test_any_arguments_are_read_back_as_they_were_written(arguments):
    assert calls_from(trained_calls.written("note", arguments, SCHEMA)) == [("note", arguments)]


def calls_from(text, cut_short=False):
    def write_value(*_):
        reply.text += '{"text": "by grammar"}'
        yield ""

    def draft():
        yield from text

    reply = SimpleNamespace(text="", draft=draft, cut_short=cut_short, max_tokens=9, write_value=write_value)
    request = lm15.Request("local", (lm15.Message.user("hi"),), tools=(lm15.FunctionTool("note", parameters=SCHEMA),))
    calls = filter(None, trained_calls.write_calls(reply, request, True))
    return [(call.name, json.loads(call.input)) for call in calls]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("Hello ::note", []),
        ("::note\ntext: a\n::note\ntext: b\n::note\ntext: a", ["a", "b"]),
        ("::nots\ntext: a\ninvented: 1", ["a"]),
        ("::note\ntext: a\ncount: many", ["by grammar"]),
        ("::note", ["by grammar"]),
    ],
)
def test_only_valid_calls_come_out(text, calls):
    assert calls_from(text) == [("note", {"text": each}) for each in calls]


def test_a_call_that_ran_out_of_tokens_is_not_taken_as_whole():
    assert calls_from("::note\ntext: a long", cut_short=True) == [("note", {"text": "by grammar"})]
