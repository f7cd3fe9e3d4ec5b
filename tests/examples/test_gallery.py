"""What every design owes: sound splits, a true picture, and the commands."""

import json
import random
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
from dspy.dsp.utils.settings import main_thread_config

from benchmarks import arithmetic, gallery
from evals.functions import generate
from evals.word_problems import splits
from kit.cli.main import main
from kit.testing import ModelServer, scripted_lm
from programs.settings_site import DEFAULTS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/gallery.md").read_text()
FUNCTIONS = [{function.name: function for function in generate(66, seed)} for seed in (0, 1)]
FIXED = {
    **{"category": "billing", "reply": "In 5 days.", "objection": "none", "name": "Lortel", "query": "Pelgus"},
    **{"plan": ["Add."], "complete": True, "missing": "no", "calculations": ["1"], "expression": "1", "lesson": "No."},
    **{"guess": "y", "answer": "1", "spec": "As asked.", "approved": True, "comment": "Fine."},
    "calls": {"tool_calls": [{"name": "submit", "args": {"answer": "1"}}]},
}
# The designs whose rows label no step's output, each with enough rows for some run to pass and become a demo.
UNLABELLED = {"coder": 2, "memory": 2, "team": 2, "roleplay": 6, "werewolf": 12, "supervisor": 2}
# How each design's thread stands once `reply` has played it.
ENDINGS = {
    "multihop": [None],
    "tickets": ["waiting"],
    "search": ["answered"],
    "agent": ["done"],
    "planner": ["done"],
    "rewoo": ["solved"],
    "reflexion": ["out of attempts"],
    "coder": ["waiting"],
    "memory": ["remembered", "answered"],
    "team": ["waiting"],
    "roleplay": ["done"],
    "werewolf": ["village won", "wolves won"],
    "supervisor": ["waiting"],
    "screen": ["done", "stuck"],
    "evolve": ["waiting"],
}
# `evolve` has its own tests, as an evaluation of it needs leave to run code. A browser makes `screen` slow.
COMMANDS = [pytest.param(name, marks=[pytest.mark.slow] * (name == "screen")) for name in ENDINGS if name != "evolve"]


def reply(prompt):
    """Plays every part of every design passably."""
    given = prompt.inputs
    match prompt.output_fields:
        case ["path"]:
            return {"path": next(line.partition(":")[0] for line in given["matches"] if "def " in line)}
        case ["old", "new"]:
            known = FUNCTIONS[0].get(re.search(r"Fix (\w+)", given["task"])[1])
            return {"old": known.wrong.strip(), "new": known.right.strip()} if known else {"old": "+", "new": "*"}
        case ["code"]:
            known = FUNCTIONS[1].get(re.search(r"function (\w+)", given["chat"][0])[1])
            return {"code": known.right if known else "pass"}
        case ["intent", *_]:
            thing, place = re.search(r"the (key|\w+ \w+)(?:.* in the (\w+))?", given["text"]).groups()
            intent = "tell" if place else "ask" if "?" in given["text"] else "forget"
            return {"intent": intent, "thing": thing, "place": place or ""}
        case ["instruction"]:
            return {"instruction": "DONE" if given["chat"] else given["task"]}
        case ["solution"]:
            a, b, c = map(int, re.findall(r"\d+", given["instruction"]))
            return {"solution": str((a + b) * c)}
        case ["verdict", "note"]:
            return {"verdict": "continue", "note": ""}
        case ["action", "element", "text"]:
            name = next(name for name in DEFAULTS if name in given["request"])
            action, element = {"none yet": ("click", name), f"clicked {name}": ("click", "Save")}.get(
                given["steps"], ("done", "Save")
            )
            return {"action": action, "element": element, "text": ""}
        case ["source"]:
            return {"source": "def answer(question):\n    return 'Pelgus'"}
        case ["say"]:
            return {"say": " ".join(re.findall(r"in secret\): (\w+ is a wolf\.)", prompt.text)) or "Hm."}
        case ["vote"]:
            exposed = [name for name in given["choices"] if f"{name} is a wolf." in prompt.text]
            return {"vote": random.Random(repr(given)).choice(exposed or given["choices"])}
    return FIXED


def block(name, language):
    return re.search(rf"^## {name}\n.*?```{language}\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL)[1].splitlines()


def ending(thread):
    return "waiting" if thread["waiting"] else thread["values"].get("status")


@pytest.mark.parametrize("name", gallery.DESIGNS)
def test_splits_are_seeded_and_share_no_input_and_loading_writes_nothing(name):
    tasks = [runpy.run_path(ROOT / f"evals/{name}.py")["task"] for _ in range(2)]
    assert not list(Path().iterdir())
    first, second = ([row for part in ("train", "val", "test") for row in task.split(part)] for task in tasks)
    assert first == second
    assert len({repr(row.inputs()) for row in first}) == len(first)


@pytest.mark.parametrize("name", gallery.DESIGNS)
def test_the_benchmark_draws_other_rows_and_enough_of_them(name):
    task, own = gallery.fresh_task(name, seed=1), import_module(f"evals.{name}").sample(0)["test"]
    train, val, test = ([repr(row.inputs()) for row in task.split(part)] for part in ("train", "val", "test"))
    assert len(set(test) - {*train, *val}) == (gallery.DESIGNS[name] or 20)
    assert len(set(test) - {repr(row.inputs()) for row in (own() if callable(own) else own)}) > len(test) / 2


@pytest.mark.parametrize("name", ENDINGS)
def test_the_docs_picture_has_the_graphs_edges(name):
    graph = getattr(import_module(f"graphs.{name}"), "graph", None) or import_module(f"evals.{name}").graph
    drawn = set()
    for line in block(name, "mermaid")[1:]:
        sources, arrow, targets = re.split(r" (-->|-\.->)(?:\|.*\|)? ", re.sub(r"\w+\(\[(\w+)\]\)", r"__\1__", line))
        drawn |= set(product(sources.strip().split(" & "), targets.split(" & "), [arrow == "-.->"]))
    assert drawn == {(edge.source, edge.target, edge.conditional) for edge in graph.get_graph().edges}


@pytest.mark.parametrize("name", COMMANDS)
def test_show_compile_eval_and_run(name, monkeypatch, capsys):
    module = import_module(f"evals.{name}")
    monkeypatch.setattr(module, "task", task := runpy.run_path(module.__file__)["task"])
    task.lm = scripted_lm(reply, record=False)
    monkeypatch.setattr("kit.track", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(main_thread_config, "lm", None)

    def kit(verb, options, *more):
        assert main([verb, module.__file__, "--json", *options.split(), *more]) == 0
        return json.loads(capsys.readouterr().out)

    assert kit("show", "--limit 1")["predictors"]
    options = f"--limit {UNLABELLED.get(name, 2)} --optimizer {'bootstrap' if name in UNLABELLED else 'labeled'}"
    with monkeypatch.context() as changed:
        if name == "werewolf":  # The scripted village wins by chance, and a program that tests worse is not saved.
            changed.setattr(task, "test", None)
        assert kit("compile", f"{options} --out tuned.json")["changed"]
    assert kit("eval", "--limit 2 --program tuned.json")["errors"] == 0
    inputs = json.dumps(dict(task.split("test")[0].inputs()))
    assert ending(kit("run", "--program tuned.json --db threads.db --input", inputs)) in ENDINGS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_the_docs_commands_work_in_a_new_project_and_process(name):
    assert main(["init"]) == 0
    with ModelServer(reply) as server:

        def kit(*words):
            command = [sys.executable, "-m", "kit", *words, "--json", "--lm", f"small@{server.url}"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        for line in block(name, "sh"):
            match shlex.split(line, comments=True):
                case ["kit", "run", *words]:
                    assert ending(kit("run", *words)) in ENDINGS[name]
                case ["kit", "threads", *words]:
                    assert ending(kit("threads", *words)) == "sent"
                case _:
                    subprocess.run(line, shell=True, check=True)
        leave = ["--on-interrupt", "true"] * (name == "evolve")
        result = kit("compile", f"evals/{name}.py", "--limit", "4", "--optimizer", "bootstrap", *leave)
    assert (result["before"]["errors"], result["after"]["errors"]) == (0, 0)


def test_the_benchmarks_fill_every_column():
    lm = scripted_lm(reply)
    assert gallery.measure("rewoo", None, 2, lm).endswith("| 2.0 | solved 2 |")
    compiled = gallery.measure("rewoo", "race", 2, lm).strip("| ").split(" | ")
    assert len(compiled) == len(gallery.COLUMNS) and all(compiled)
    assert "calls" in gallery.measure("multihop_options", "race", 2, lm, estimate=True)
    for name in arithmetic.DESIGNS:
        assert len(arithmetic.measure(name, splits()["test"][:1], lm)) == len(arithmetic.COLUMNS) - 1
