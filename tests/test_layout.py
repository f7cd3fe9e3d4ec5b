import ast
import graphlib
import itertools
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
KIT_LAYERS = ["private", "bridge", "models", "runtime", "tracking", "evaluation", "optimize", "temporal", "cli"]
EXAMPLE_LAYERS = ["programs", "graphs", "evals"]


def imports(folder):
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def offenders(folder, forbidden):
    prefixes = tuple(f"{name}." for name in forbidden)
    return [f"{file.relative_to(ROOT)}: {name}" for file, name in imports(folder) if f"{name}.".startswith(prefixes)]


@pytest.mark.parametrize("layer", KIT_LAYERS)
def test_the_kit_imports_downwards(layer):
    assert not offenders(f"kit/{layer}", [f"kit.{name}" for name in KIT_LAYERS[KIT_LAYERS.index(layer) + 1 :]])


@pytest.mark.parametrize("layer", EXAMPLE_LAYERS)
def test_the_examples_import_downwards(layer):
    assert not offenders(layer, [*EXAMPLE_LAYERS[EXAMPLE_LAYERS.index(layer) + 1 :], "tests", "benchmarks"])


def test_the_kit_imports_no_example():
    assert not offenders("kit", [*EXAMPLE_LAYERS, "tests", "benchmarks"])


def test_no_modules_import_each_other_in_a_circle():
    def module(file):
        return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    modules = set(map(module, (ROOT / "kit").rglob("*.py")))
    needs = {name: set() for name in modules - {"kit"}}  # The root only lists names, and loads them on first use.
    for file, name in imports("kit"):
        if module(file) in needs and (found := next((n for n in (name, name.rpartition(".")[0]) if n in needs), None)):
            needs[module(file)].add(found)
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(needs)


def test_a_run_has_one_context_and_hides_nothing_in_dspys_settings():
    sources = {str(file.relative_to(ROOT)): file.read_text() for file in (ROOT / "kit").rglob("*.py")}
    with_variables = {name for name, text in sources.items() if "ContextVar(" in text and "mini" not in name}
    assert with_variables == {"kit/context.py", "kit/cli/output.py", "kit/temporal/graphs/step.py"}
    assert not [name for name, text in sources.items() if re.search(r"dspy\.context\([^)]*kit_", text)]


def test_libraries_are_patched_only_from_the_private_package():
    patching = {file for file, name in imports("kit") if name == "kit.private.patching.patch"}
    assert patching and not [file for file in patching if "private" not in file.parts[-3:]]


def test_only_tracking_imports_mlflow():
    assert {found.split("/")[1] for found in offenders("kit", ["mlflow"])} == {"tracking"}


def test_private_names_are_imported_only_where_a_test_watches_them():
    def is_private(name):
        return not name.startswith("kit.") and any(re.match("_[^_]", part) for part in name.split("."))

    outside = [(file, name) for file, name in imports("kit") if "private" not in (file.stem, *file.parts[-3:])]
    assert not [f"{file.relative_to(ROOT)}: {name}" for file, name in outside if is_private(name)]


def test_importing_has_no_side_effects():
    code = """
import os, threading, dspy
before = dspy.Predict.forward, threading.Thread.start, dict(os.environ)
import kit
[getattr(kit, name) for name in kit.__all__]
assert before == (dspy.Predict.forward, threading.Thread.start, dict(os.environ))
assert threading.active_count() == 1 and not os.listdir()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_requirement_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines()[1:])
    needed = map(Requirement, itertools.chain(project["dependencies"], *project["optional-dependencies"].values()))
    pinned = [each for each in needed if each.name != project["name"]]
    assert pinned and not [each for each in pinned if not each.specifier.contains(pins.get(each.name, "0.dev0"))]
