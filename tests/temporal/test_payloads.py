import json
import threading

import dspy
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import SecretStr

import kit
from kit.models.meter import meter
from kit.models.usage import Call
from kit.temporal.graphs.sealing import seal, unseal
from kit.temporal.payloads import Raised, holds_credential, pack, portable, unpack
from kit.temporal.rows.coordinator import Account

leaves = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.text(max_size=3) | st.sampled_from(["$kit", "$keys"]) | st.integers(0, 3)
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner))


@given(values)
@example({"b": [{"z": 1, "y": 2}], "a": None})
def test_a_sealed_value_comes_back_from_temporals_json_as_it_was(value):
    stored = json.dumps(seal(value, "It"), sort_keys=True)
    assert repr(unseal(json.loads(stored))) == repr(value)


def test_a_newer_payload_is_refused():
    with pytest.raises(kit.KitError, match="format 9"):
        unpack(b"\x09" + pack(1)[1:])


@pytest.mark.parametrize(
    "value",
    [{"api_key": "plain"}, dspy.Prediction(text="Bearer a1b2c3d4e5"), [SecretStr("x")], b"sk-A1b2C3d4E5f6G7h8I9j0"],
)
def test_a_credential_is_seen_in_any_form(value):
    assert holds_credential(value) and not holds_credential({"question": "What is a key?", "tokens": 3})


def test_an_image_is_no_credential():
    assert not holds_credential({"image": f"data:image/png;base64,{'iVBO' * 600}AIza{'Rw0K' * 600}"})


def test_only_what_cannot_travel_is_flattened():
    value = unpack(pack(portable(dspy.Prediction(lock=[threading.Lock(), (1, 2)]))))
    assert isinstance(value, dspy.Prediction) and value.lock[1] == (1, 2) and "lock" in value.lock[0]


@pytest.mark.parametrize("error", [KeyError("k"), OSError(2, "gone"), json.JSONDecodeError("bad", "", 0)])
def test_an_error_keeps_its_class_and_text(error):
    revived = Raised.of(error).revived()
    assert isinstance(revived, type(error)) and Raised.of(revived) == Raised.of(error)


def test_a_query_that_arrives_twice_is_counted_once():
    with kit.Budget(calls=2) as budget, meter() as spent:
        account, call = Account({}), Call("model", input_tokens=1, output_tokens=1)
        asked = [account.admit("a", n, "model", None, 0, [call] * n) for n in (0, 0, 1, 1, 2)]
    assert asked == [True, True, True, True, False]
    assert spent.usage.calls == budget.spent.calls == 2
