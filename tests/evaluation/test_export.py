import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

import kit
from kit.evaluation.export import append_rows, write_rows

cells = st.text(alphabet="ab1é語 ,;|\t\r\n\"'=+-@\u2028", max_size=8)


def read(path):
    return [example.toDict() for example in kit.examples(path, inputs="question")]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4, unique_by=lambda pair: pair[0].strip())
)
@pytest.mark.parametrize("path", ["rows.csv", "rows.tsv", "rows.json", "rows.jsonl"])
def test_written_and_appended_rows_read_back_unchanged(path, pairs):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    write_rows(path, rows[:1])
    assert append_rows(path, rows + rows) == len(rows) - 1
    assert read(path) == rows


def test_formulas_stay_text_and_numbers_stay_numbers():
    write_rows("rows.csv", [{"=a": "=1+1", "b": "@x", "c": " -2+3", "d": "\t=1", "e": -1.5, "f": "x;=1"}])
    text = Path("rows.csv").read_text()
    header, row = csv.reader(text.splitlines())
    assert (header[0], row) == ("'=a", ["'=1+1", "'@x", "' -2+3", "'\t=1", "-1.5", "x;=1"])
    assert '"x;=1"' in text


def test_any_value_can_be_written():
    row = {"a": dspy.Prediction(x={1}), "b": AIMessage("hi"), "c": float("nan"), "d": object, "e": "cut \ud83d"}
    write_rows("rows.jsonl", [row])
    saved = json.loads(Path("rows.jsonl").read_text())
    assert (saved["a"], saved["b"]["content"], saved["c"], saved["e"]) == ({"x": [1]}, "hi", None, "cut \ud83d")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_appending_keeps_the_file_as_it_was(encoding):
    old = 'Our rows\r\n\r\nNotes;Answer;Question\r\n"déjà vu";=A1;Où est le café?'
    Path("rows.csv").write_bytes(old.encode(encoding))
    rows = [{"question": "Où est le café?", "answer": "=A1"}, {"question": "Été?", "answer": 7}]
    assert append_rows("rows.csv", rows) == 1
    assert Path("rows.csv").read_bytes() == (old + "\r\n;7;Été?\r\n").encode(encoding)


def test_appending_loses_no_field_and_no_character():
    Path("rows.csv").write_bytes("Title\nQuestion;Answer\nOù est le café?;a\n".encode("cp1252"))
    append_rows("rows.csv", [{"question": "語?", "trace": "t1"}])
    assert Path("rows.csv").read_text("utf-8-sig") == "Title\nQuestion;Answer;trace\nOù est le café?;a;\n語?;;t1\n"


def test_appending_to_json_lines_keeps_their_spelling():
    Path("rows.jsonl").write_text('{"Question":"q"}')
    assert append_rows("rows.jsonl", [{"question": "q"}, {"question": "r"}]) == 1
    assert Path("rows.jsonl").read_text() == '{"Question":"q"}\n{"Question": "r"}\n'


def test_simultaneous_appends_all_land():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: append_rows("new/rows.csv", [{"question": f"q{n}"}]), range(8)))
    assert len(read("new/rows.csv")) == 8


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "x,y\n1,2"), ("a.csv", 'question\n"open'), ("a.json", '{"data": []}'), ("a.jsonl", "{"), ("a.xlsx", "")],
)
def test_a_file_that_cannot_take_rows_is_left_alone(name, content):
    Path(name).write_text(content)
    with pytest.raises(kit.KitError, match=name):
        append_rows(name, [{"question": "q"}])
    assert Path(name).read_text() == content
