"""Files that earlier releases wrote must open whole. Add a fixture for each new format version; never remake one."""

import json
import sqlite3
from pathlib import Path
from typing import Literal

import dspy
import pytest
from langgraph.types import Command

import kit
from kit.bridge.dspy_binder import field_types
from kit.bridge.saved import SavedProgram
from kit.evaluation.report import read_report
from tests.shapes import exact, rows, two_steps
from tests.stored.durable import THREAD, build

HERE = Path(__file__).parent


def test_program_version_1(lm):
    tuned = kit.load(HERE / "program-1.json", two_steps()).graph
    assert tuned.invoke({"question": "new"})["answer"] == "NEW"
    assert "Be loud." in lm.prompts[-1].instructions and lm.prompts[-1].demos == [{"topic": "word0", "answer": "WORD0"}]


def test_report_version_1(lm):
    recorded = read_report(HERE / "report-1.json")
    assert (recorded.score, recorded.trials, recorded.usage.calls) == (pytest.approx(1 / 3), 2, 12)
    assert recorded.rows[0].prediction.answer == "WORD0"
    assert kit.compare(recorded, kit.evaluate(two_steps(), exact, rows(3))).difference == 0


def test_threads_version_1():
    with sqlite3.connect("threads.db") as db:
        db.executescript((HERE / "threads-1.sql").read_text())
    db.close()
    effects = []
    state = build("threads.db", effects).invoke(Command(resume=True), THREAD)
    assert [message.text for message in state["messages"]] == ["hello", "drafted", "reserved A, sent A"]
    assert state["draft"] == dspy.Prediction(text="A") and isinstance(state["draft"], dspy.Prediction)
    assert effects == ["sent"]  # The reservation was recorded before the pause.


@pytest.mark.parametrize(
    ("written", "annotation"),
    [
        ("Optional[str]", str | None),
        ("Union[int, str, NoneType]", int | str | None),
        ("list[Optional[dict[str, Union[int, float]]]]", list[dict[str, int | float] | None]),
        ("Optional[Literal['Union[a, b]', \"it's]\"]]", Literal["Union[a, b]", "it's]"] | None),
    ],
)
def test_a_union_that_an_older_python_wrote_is_no_drift(written, annotation):
    stored = json.loads((HERE / "program-1.json").read_text())
    stored["predictors"][0]["types"]["topic"] = written
    Path("program.json").write_text(json.dumps(stored))
    signature = dspy.Signature("question -> topic").with_updated_fields("topic", type_=annotation)
    assert SavedProgram.read("program.json").call_sites[0].source["types"] == field_types(signature)
