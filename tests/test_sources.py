import sys
from pathlib import Path

import pytest

from kit.sources import defined_in, import_file, project_files


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("laid_out")]:
        del sys.modules[name]


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_folder_with_no_init_file_is_a_package_to_relative_imports():
    write(laid_out__graph="from .steps import value", laid_out__steps="value = 7")
    assert defined_in("laid_out/graph.py", "value") == 7


def test_a_script_finds_the_package_under_src_and_takes_its_files():
    write(checks__laid_out_script="from laid_out.graph import value", src__laid_out__graph="value = 7")
    script = Path("checks/laid_out_script.py").resolve()
    assert import_file(script).value == 7
    assert sorted(project_files(script)) == ["laid_out/graph.py", "laid_out_script.py"]


def test_a_file_named_like_a_library_replaces_nothing():
    library = sys.modules["random"]
    write(random="import random\nvalue = random.Random(0).randrange(1)")
    assert defined_in("random.py", "value") == 0
    assert sys.modules["random"] is library
