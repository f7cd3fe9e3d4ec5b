import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
KIT_LAYERS = ["models", "runtime", "bridge", "evaluation", "optimize", "temporal", "cli"]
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


def test_only_tracking_imports_mlflow():
    assert all(found.startswith("kit/tracking/") for found in offenders("kit", ["mlflow"]))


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


def test_each_range_that_ends_at_a_tested_version_ends_at_the_pinned_one():
    ranges = re.findall(r'"([\w-]+)>=[\d.]+,<=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert ranges and not [name for name, highest in ranges if f"{name}=={highest}" not in pins]
