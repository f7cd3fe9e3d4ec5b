import copy
import datetime
import itertools
import json
import pickle
import re
import zipfile
from pathlib import Path

import dspy
import openpyxl
import pyarrow.parquet
import pytest

import kit

CLEAN = 'question,answer\n"Où est le café, Zoë?",007\n"Say ""hi""\ntwice",NA\n'
ROWS = [{"question": "Où est le café, Zoë?", "answer": "007"}, {"question": 'Say "hi"\ntwice', "answer": "NA"}]


def read(name, content, inputs="question", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return kit.examples(name, inputs=inputs, **options)


def plain(examples):
    return [example.toDict() for example in examples]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


SAVED = {
    "clean.csv": CLEAN,
    "upper.CSV": CLEAN.replace("question,answer", " QUESTION ,Answer"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.encode("cp1252"),
    "unicode.txt": CLEAN.replace('",', '"\t').replace("n,a", "n\ta").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + CLEAN.replace('",', '";').replace("n,a", "n;a"),
    "commas.tsv": CLEAN,
    "titled.csv": 'Question\n"Set 2", by "us"\n,\n' + CLEAN + ",\n\n",
    "padded.csv": CLEAN.replace('",', '", ').replace("n,a", "n, a"),
    "indexed.csv": ',question,answer,\n0,"Où est le café, Zoë?",007,\n1,"Say ""hi""\ntwice",NA,\n',
    "joined.csv": CLEAN.replace("007\n", "007\nquestion,answer\n"),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"tags": ["a"], "data": ROWS}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-16"),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "list.jsonl": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    examples = read(name, SAVED[name])
    assert plain(examples) == ROWS
    assert examples[0].inputs().keys() == ["question"]


def test_workbooks_and_parquet_and_iterables():
    rows = [["Our questions"], [], [None, "Question", "Answer"], *([None, *row.values()] for row in ROWS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    for source in (workbook(notes=[["x"]], rows=rows), Path("rows.parquet"), iter(ROWS), map(dspy.Example, ROWS)):
        assert plain(kit.examples(source, inputs="question")) == ROWS


def test_typed_cells_read_as_their_csv_would():
    cells = [42, 0.1 + 0.2, True, datetime.datetime(2024, 2, 1), None]
    path = workbook(rows=[["question", "answer"], *(["q", cell] for cell in cells)])
    assert [row.answer for row in kit.examples(path, inputs="question")] == ["42", "0.3", "TRUE", "2024-02-01", ""]


def test_a_merged_label_belongs_to_each_of_its_rows():
    book = openpyxl.load_workbook(workbook(rows=[["question", "answer"], ["a", "yes"], ["b"]]))
    book["rows"].merge_cells("B2:B3")
    book.save("book.xlsx")
    assert [row.answer for row in kit.examples("book.xlsx", inputs="question")] == ["yes", "yes"]


@pytest.mark.parametrize(("cell", "message"), [("#N/A", "the error #N/A"), ("=1+1", "a formula with no stored value")])
def test_a_cell_that_would_be_lost_is_named_unless_it_is_outside_the_table(cell, message):
    path = workbook(notes=[[cell]], rows=[[cell], ["question", "answer"], ["q", "a"]])
    assert plain(kit.examples(path, inputs="question")) == [{"question": "q", "answer": "a"}]
    for last in (["r", cell], [None, cell]):
        with pytest.raises(kit.KitError, match=f"sheet rows, cell B3 holds {message}"):
            kit.examples(workbook(rows=[["question", "answer"], ["q", "a"], last]), inputs="question")


@pytest.mark.parametrize(
    ("stored", "answer"),
    [("><f>1+1</f><v>2</v>", "2"), (' t="str"><f>""</f><v></v>', ""), ("><f>1+1</f><v>0</v>", None)],
)
def test_a_formula_gives_its_stored_value_but_not_a_writers_placeholder(stored, answer):
    with zipfile.ZipFile(workbook(rows=[["question", "answer"], ["q", "=1+1"]])) as old:
        members = {name: old.read(name).decode() for name in old.namelist()}
    with zipfile.ZipFile("book.xlsx", "w") as new:
        for name, text in members.items():
            new.writestr(name, re.sub("><f>.*?(?=</c>)", stored, text))
    if answer is None:
        with pytest.raises(kit.KitError, match="no stored value"):
            kit.examples("book.xlsx", inputs="question")
    else:
        assert kit.examples("book.xlsx", inputs="question")[0].answer == answer


def test_a_code_keeps_the_zeros_that_its_format_shows():
    book = openpyxl.load_workbook(workbook(rows=[["question", "answer"], ["a", 7], ["b", 7]]))
    book["rows"]["B2"].number_format = book["rows"]["B9"].number_format = "000"
    book.save("book.xlsx")
    assert [row.answer for row in kit.examples("book.xlsx", inputs="question")] == ["007", "7"]


def test_several_fitting_sheets_need_a_choice():
    path = workbook(train=[["question"], ["a"]], test=[["question"], ["b"]])
    with pytest.raises(kit.KitError, match="several sheets: train, test"):
        kit.examples(path, inputs="question")
    with pytest.raises(kit.KitError, match="no sheet 'val'"):
        kit.examples(path, inputs="question", sheet="val")
    assert kit.examples(path, inputs="question", sheet="test")[0].question == "b"


def test_inputs_keep_the_given_name_and_labels_answer_to_any_spelling():
    (row,) = read("a.csv", "User Query,Gold Answer\n q , a \n", inputs="userQuery")
    assert dict(row.inputs()) == {"userQuery": " q "}
    for clone in (row, copy.deepcopy(row), pickle.loads(pickle.dumps(row))):
        assert clone.gold_answer == clone["Gold Answer"] == clone.goldAnswer == clone.get("GOLD_ANSWER") == " a "
    assert not hasattr(row, "answer")


def test_a_long_cell_and_a_named_encoding():
    assert len(read("long.csv", "question\n" + "x" * 500_000)[0].question) == 500_000
    assert read("polish.csv", "question\nŁódź".encode("cp1250"), encoding="cp1250")[0].question == "Łódź"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt;answer\nq;a", "a.csv, line 1 has no column 'question'. Its columns are: 'prompt', 'answer'"),
        ("a.csv", 'question,answer\n"a\nb",c\nq,a,b', "a.csv, line 4 has a value under no column name: 'b'"),
        ("a.csv", "Title\nquestion,answer\nq", "a.csv, line 3 ends before the column 'answer'"),
        ("a.csv", 'question,answer\nq,a\n"q,a\nq,a', "a.csv, line 3 has a stray or unclosed quote"),
        ("a.csv", "question,answer\n ,a", "a.csv, line 2 has nothing under 'question'"),
        ("a.csv", "question,Answer,answer\nq,a,b", "more than one column 'answer'"),
        ("a.csv", "question,answer\n", "holds no rows"),
        ("a.csv", "", "holds no rows"),
        ("a.csv", bytes(range(256)), "a.csv"),
        ("a.jsonl", '{"question": "q"}\n\n{"question": "q"\n{"question": "q"}', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '{"question": "q"}\n{"prompt": "q"}', "a.jsonl, line 2 has no column 'question'"),
        ("a.jsonl", '{"question": "q", "question": "r"}', "key 'question' twice"),
        ("a.json", '[{"question": "q"}, 3]', "a.json, row 2 is 3, not an object"),
        ("a.json", '{"question": ["q"], "answer": ["a"]}', "columns, not rows"),
        ("a.json", '{"train": [{"question": "q"}], "test": [{"question": "r"}]}', "several lists of rows"),
        ("a.json", '{"question": ' + "[" * 150 + "]" * 150 + "}", "limit of 100 levels"),
        ("a.json", "[" * 100_000, "limit of 100 levels"),
        ("a.xlsx", "question", "Cannot read a.xlsx as a workbook"),
        ("a.parquet", "question", "Cannot read a.parquet as Parquet"),
        ("a.pdf", "question", "Cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_by_name(name, content, message):
    with pytest.raises(kit.KitError) as raised:
        read(name, content)
    assert message in str(raised.value)


@pytest.mark.parametrize(("source", "message"), [("gone.csv", "No such file"), (ROWS[0], "not a dict"), (3, "int")])
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(kit.KitError, match=message):
        kit.examples(source, inputs="question")


def test_size_limits(monkeypatch):
    with Path("big.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(kit.KitError, match="limit of 256 MB"):
        kit.examples("big.csv", inputs="question")
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1000000"] = "question", "stray"
    book.save("sparse.xlsx")
    with pytest.raises(kit.KitError, match="reaches XFD1000000"):
        kit.examples("sparse.xlsx", inputs="question")
    monkeypatch.setattr("kit.evaluation.formats.common.MAX_ROWS", 10)
    with pytest.raises(kit.KitError, match="limit of 10 rows"):
        kit.examples(itertools.repeat(ROWS[0]), inputs="question")
