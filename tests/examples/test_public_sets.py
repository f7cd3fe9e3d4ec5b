"""Each eval script, on made-up rows in its data set's format."""

import json
import runpy
from pathlib import Path

import dspy
import pytest

import kit
from kit.testing import scripted_lm

EVALS = Path(__file__).parents[2] / "evals"
SQUAD = {"context": "Ann keeps bees.", "qas": [{"question": "Who?", "answers": [{"text": "Ann"}, {"text": "she"}]}]}
SETS = {
    "snips": ({"test.csv": "text,intent\nPlay a song,PlayMusic"}, {"intent": "PlayMusic"}),
    "banking77": (
        {"test.csv": "text,category\nLost it,lost", "categories.json": '["fee", "lost"]'},
        {"intent": "lost"},
    ),
    "gsm8k": (
        {"test.jsonl": json.dumps({"question": "Twice 600?", "answer": "It is <<2*600=1200>>1200.\n#### 1,200"})},
        {"reasoning": "Double it.", "answer": 1200},
    ),
    "hotpotqa": (
        {
            "test.jsonl": '{"question": "Who keeps bees?", "answer": "Ann"}',
            "corpus.jsonl": '{"title": "Ann", "text": "Ann keeps bees."}',
        },
        {"name": "Ann", "answer": "Ann"},
    ),
    "squad": ({"test.json": json.dumps({"data": [{"paragraphs": [SQUAD]}]})}, {"answer": "she"}),
}


@pytest.mark.parametrize("name", SETS)
def test_the_script_scores_a_right_reply(name, monkeypatch):
    files, reply = SETS[name]
    Path(name).mkdir()
    for file, content in files.items():
        Path(name, file).write_text(content)
    monkeypatch.setenv("KIT_DATA", ".")
    script = runpy.run_path(EVALS / f"{name}.py")
    with dspy.context(lm=scripted_lm(reply)):
        assert kit.evaluate(script["task"].graph, script["task"].metric, script["read"]("test")).score == 1


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("folder", ["", "elsewhere"])
def test_missing_data_says_what_to_set(name, folder, monkeypatch):
    monkeypatch.setenv("KIT_DATA", folder)
    with pytest.raises(kit.KitError, match=f"Set KIT_DATA to the folder that holds {name}/"):
        runpy.run_path(EVALS / f"{name}.py")["read"]("test")


def test_the_assistant_gets_the_tools_that_the_data_lists(monkeypatch):
    Path("snips-tools").mkdir()
    Path("snips-tools/tools.json").write_text('{"PlayMusic": ["artist", "genre"], "RateBook": ["object_name"]}')
    Path("snips-tools/test.jsonl").write_text('{"text": "Play jazz", "tool": "PlayMusic", "args": {"genre": "jazz"}}')
    monkeypatch.setenv("KIT_DATA", ".")
    task = runpy.run_path(EVALS / "snips_tools.py")["task"]
    lm = scripted_lm({"tool_calls": [{"name": "PlayMusic", "args": {"genre": "rock"}}]})
    report = kit.evaluate(task.graph, task.metric, task.split("test"), lm=lm, **task.options)
    assert (report.score, report.parts["tool"].score, report.usage.calls) == (0, 1, 1)
