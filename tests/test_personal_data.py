import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn

from kit.personal_data import replace_personal_data
from kit.redaction import redact, redact_value

KEY = "sk-proj-" + "Zx81" * 9
# (the words before, the value)
PERSONAL = [
    ("Write to ", "jane.o'neil+shop@gmail.com"),
    ("请联系", "li.wei@163.com"),
    ("From ", "ada@example.com"),
    ("I paid with ", "4111 1111 1111 1111"),
    ("The order was paid by ", "4111111111111111"),
    ("In JSON text:\\n", "bob@gmail.com"),
    ("Charge ", "5555555555554444"),
    ("Use ", "3782-822463-10005"),
    ("My card is ", "4532 1234 5678 9012"),
    ("Pay into ", "DE89 3704 0044 0532 0130 00"),
    ("Pay into ", "GB29NWBK60161331926819"),
    ("I am on ", "+44 20 7946 0958"),
    ("I am on ", "+49 (0)30 901820"),
    ("I am on ", "(415) 555-2671"),
    ("I am on ", "+1 415 555 0132"),
    ("I am on ", "555-123-4567"),
    ("I am on ", "06 12 34 56 78"),
    ("My phone is ", "2125557788"),
    ("It is ", "536-22-1234"),
    ("SSN: ", "536221234"),
    ("National insurance number ", "AB 12 34 56 C"),
    ("Passport ", "X1234567"),
    ("Sou ", "390.533.447-05"),
    ("Sono ", "RCCMNL83S18D969H"),
    ("Seen from ", "81.2.69.142"),
    ("Seen from ", "2a02:8108:1c0:47::9f"),
    ("It rejects ", KEY),
    ("It rejects ", "AKIA" + "Q7" * 8),
    ("Log in with password=", "hunter22"),
]
ORDINARY = [
    "Order 4111111111111111 and order 112-1234567-1234567, invoice 415-555-2671, #2125557788",
    "It cost $1,234,567.89, or 1 234 567 euros, up +1200000.50",
    "Call me on 2024-03-15 10:30, or on 15.03.2024",
    "2125557788 and 1700000000000 and 0.4111111111111111",
    "550e8400-e29b-41d4-a716-446655440000, ISBN 978-0-306-40615-7, 1Z999AA10123456784",
    "Version 10.0.19.41 and 1.2.3.4 run on 127.0.0.1 and 192.168.1.7 at 10:30:45:12",
    "Send it to billing@acme.com with logo@2x.png, from git@github.com",
    "password_reset; UPDATE users SET password=:new_hash",
    "I bought a mobile for 12999000 rupiah",
    "My passport expires 2031-05-17",
    "data:image/png;base64,AAAA/4111111111111111/" + "AKIA" + "Q7" * 8 + "+AA==",
    "AAAA" * 70 + "/4111111111111111/",
]


@pytest.mark.parametrize(("before", "value"), PERSONAL)
def test_a_value_is_replaced_once_and_the_words_around_it_stay(before, value):
    replaced = replace_personal_data(f"{before}{value} please.")
    assert value not in replaced and replaced.startswith(before) and replaced.endswith(" please.")
    assert replace_personal_data(replaced) == replaced == redact(replaced)
    assert replace_personal_data(f"{before}{value}", keep=f"Ours is {value}.") == f"{before}{value}"


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text):
    assert replace_personal_data(text) == text


def test_a_demo_still_makes_sense():
    demo = replace_personal_data(
        {
            "text": "I'm Jane@Gmail.com, +1 (415) 555-2671, SSN 536221234. Refund 4111-1111-1111-1111 to "
            "de89 3704 0044 0532 0130 00 now.",
            "args": {"to": "jane@gmail.com", "n": 4155552671, "x": "536-22-1234", "y": "4111111111111111"},
            "answer": ["DE89370400440532013000", {"order_id": 2125557788, "amount": 12.5, "ok": True}],
        }
    )
    args, digits = demo["args"], re.sub(r"\W", "", demo["text"]).upper()
    assert args["to"].endswith("@example.com") and args["to"] in demo["text"]
    assert re.fullmatch(r"\d{3}55501\d\d", str(args["n"])) and str(args["n"]) in digits
    assert re.fullmatch(r"900-00-\d{4}", args["x"]) and args["x"].replace("-", "") in digits
    assert luhn.is_valid(args["y"]) and args["y"] in digits and args["y"] != "4111111111111111"
    assert iban.is_valid(demo["answer"][0]) and demo["answer"][0] in digits and "3704" not in digits
    assert demo["answer"][1] == {"order_id": 2125557788, "amount": 12.5, "ok": True}


def test_a_field_name_tells_what_its_value_is():
    row = {"phoneNumber": "2125557788", "tax_id": "12345678901", "password": "hunter22", "said": "It is hunter22."}
    replaced = replace_personal_data(row)
    assert all(replaced[name] != row[name] for name in row) and replaced["password"] in replaced["said"]
    assert redact_value(replaced) == replaced


def test_numbers_side_by_side_are_each_replaced():
    replaced = replace_personal_data("415-555-2671 212-555-7788 9 am; 4111 1111 1111 1111 123,5555555555554444")
    assert not re.search("555-2671|555-7788|4111|555555", replaced) and " 9 am" in replaced


def test_another_process_gives_the_same_stand_ins():
    texts = ["".join(pair) for pair in PERSONAL]
    code = f"import json, kit.personal_data as p; print(json.dumps(p.replace_personal_data({texts!r})))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == replace_personal_data(texts)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PERSONAL), max_size=4), st.text(max_size=8))
def test_any_mixture_loses_its_values_and_is_then_stable(pairs, noise):
    replaced = replace_personal_data({"text": ", and ".join(map("".join, pairs)), "noise": noise})
    assert not any(value in replaced["text"] for _, value in pairs)
    assert replace_personal_data(replaced) == replaced
