import ast
import subprocess
import sys
from pathlib import Path

import pytest

KIT = Path(__file__).parents[2] / "kit"
MINIS = sorted((KIT / "mini").rglob("*.py"))


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(KIT.parent).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def is_mini(name):
    return f"{name}.".startswith("kit.mini.")


@pytest.mark.parametrize("file", MINIS, ids=lambda file: file.name)
def test_a_mini_is_short_and_imports_only_the_standard_library(file):
    assert len(file.read_text().splitlines()) < 300
    assert [name for name in imported_by(file) if name.split(".")[0] not in sys.stdlib_module_names] == [
        name for name in imported_by(file) if is_mini(name)
    ]


def test_the_minis_load_with_no_package_installed():
    names = ", ".join(f"kit.mini.{file.stem}" for file in MINIS if file.stem != "__init__")
    subprocess.run([sys.executable, "-S", "-E", "-c", f"import {names}"], cwd=KIT.parent, check=True)


def test_nothing_else_in_the_kit_imports_a_mini():
    others = [file for file in KIT.rglob("*.py") if file not in MINIS]
    assert others
    assert not [file for file in others if any(map(is_mini, imported_by(file)))]
