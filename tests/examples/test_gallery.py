"""What every design owes: sound splits, and the four commands."""

import json
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
from dspy.dsp.utils.settings import main_thread_config

from benchmarks import arithmetic, gallery
from evals.word_problems import splits
from kit.cli.main import main
from kit.testing import scripted_lm

REPLY = {
    **{"category": "billing", "reply": "In 5 days.", "objection": "none", "query": "x", "guess": "y", "answer": "1"},
    **{"plan": ["Add."], "complete": True, "missing": "no", "calculations": ["1"], "expression": "1", "lesson": "No."},
    "calls": {"tool_calls": [{"name": "submit", "args": {"answer": "1"}}]},
}
INPUTS = {"tickets": "ticket", "agent": "request"} | dict.fromkeys(
    ["search", "planner", "rewoo", "reflexion"], "question"
)


@pytest.mark.parametrize("name", INPUTS)
def test_splits_are_seeded_and_share_no_input_and_loading_writes_nothing(name):
    module = import_module(f"evals.{name}")
    tasks = [module.task, runpy.run_path(module.__file__)["task"]]
    first, second = ([*task.train, *task.val, *task.test] for task in tasks)
    assert first == second
    assert len({repr(row.inputs()) for row in first}) == len(first)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", INPUTS)
def test_the_commands_work(name, monkeypatch, capsys):
    module = import_module(f"evals.{name}")
    monkeypatch.setattr(module.task, "lm", scripted_lm(REPLY))
    monkeypatch.setattr("kit.track", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(main_thread_config, "lm", None)

    def command(verb, options):
        assert main([verb, module.__file__, "--json", *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    assert command("show", "--limit 1")["predictors"]
    assert command("compile", "--limit 2 --optimizer labeled --out tuned.json")["changed"]
    assert command("eval", "--limit 2 --program tuned.json")["errors"] == 0
    thread = command("run", f"--program tuned.json --db threads.db -i {INPUTS[name]}=Why?")
    assert thread["status"] == ("waiting" if name == "tickets" else "done")


@pytest.mark.parametrize("name", gallery.DESIGNS)
def test_the_docs_picture_has_every_node(name):
    page = (Path(__file__).parents[2] / "docs/gallery.md").read_text()
    picture = re.search(rf"^## {name}\n\n```mermaid(.*?)```", page, re.MULTILINE | re.DOTALL)[1]
    graph = getattr(import_module(f"graphs.{name}"), "graph", None) or import_module(f"evals.{name}").task.graph
    assert set(graph.builder.nodes) <= set(re.findall(r"\w+", picture))


def test_the_benchmarks_fill_every_column():
    lm = scripted_lm(REPLY)
    assert gallery.measure("rewoo", None, 2, lm).endswith("| 2.0 | solved 2 |")
    for name in arithmetic.DESIGNS:
        assert len(arithmetic.measure(name, splits()["test"][:1], lm)) == len(arithmetic.COLUMNS) - 1
