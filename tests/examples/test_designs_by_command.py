"""The commands on five designs, with one scripted model that plays every part passably."""

import importlib
import json
import random
import re
import sys
from pathlib import Path

import pytest
from dspy.dsp.utils.settings import main_thread_config

from evals.functions import generate
from kit.cli.main import main
from kit.testing import scripted_lm

RIGHT = [{function.name: function for function in generate(66, seed)} for seed in (0, 1)]
DESIGNS = ["coder", "memory", "roleplay", "team", "werewolf"]


def reply(prompt):
    given, asked = prompt.inputs, prompt.output_fields
    if "old" in asked:
        function = RIGHT[0][re.search(r"Fix (\w+)", given["task"])[1]]
        return {"old": function.wrong.strip(), "new": function.right.strip()}
    if "path" in asked:
        return {"path": next(line.partition(":")[0] for line in given["matches"] if "def " in line)}
    if "code" in asked:
        return {"code": RIGHT[1][re.search(r"function (\w+)", given["chat"][0])[1]].right}
    if "intent" in asked:
        thing, place = re.search(r"the (\w+ \w+)(?:.* in the (\w+))?", given["text"]).groups()
        return {
            "intent": "tell" if place else "ask" if "?" in given["text"] else "forget",
            "thing": thing,
            "place": place or "",
        }
    if "instruction" in asked:
        return {"instruction": "DONE" if given["chat"] else given["task"]}
    if "solution" in asked:
        a, b, c = map(int, re.findall(r"\d+", given["instruction"]))
        return {"solution": str((a + b) * c)}
    vote = random.Random(repr(given)).choice(given.get("choices", [""]))
    return {"spec": "As asked.", "approved": True, "comment": "Fine.", "say": "Hm.", "vote": vote}


@pytest.mark.parametrize("name", DESIGNS)
def test_no_input_is_in_two_splits(name, monkeypatch):
    task = importlib.import_module(f"evals.{name}").task
    monkeypatch.setattr(task, "split", lambda part: rows() if callable(rows := getattr(task, part)) else rows)
    rows = [row for part in ("train", "val", "test") for row in task.split(part)]
    for field in rows[0].inputs():
        assert len({repr(row[field]) for row in rows}) == len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_run_eval_compile_and_show(name, monkeypatch, capsys):
    module = importlib.import_module(f"evals.{name}")
    monkeypatch.setitem(main_thread_config, "lm", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(module.task, "lm", scripted_lm(reply, record=False))
    for part in ("train", "val", "test"):
        rows = getattr(module.task, part)
        monkeypatch.setattr(module.task, part, (rows() if callable(rows) else rows)[:6])

    def kit(verb, *options):
        assert main([verb, module.__file__, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    assert kit("show")["predictors"]
    report = kit("eval")
    assert report["score"] > 0 and report["errors"] == 0
    kit("compile", "--optimizer", "bootstrap", "--out", "tuned.json")
    assert any(predictor["demos"] for predictor in json.loads(Path("tuned.json").read_text())["predictors"])
    inputs = json.dumps(dict(module.task.test[0].inputs()))
    thread = kit("run", "--program", "tuned.json", "--db", "threads.db", "--input", inputs)
    assert thread["values"]["status"] != "running" or thread["waiting"]
