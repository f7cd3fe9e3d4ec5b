import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import MARK, with_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    Path("page.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{python_in(page)}")
    finished = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [target.partition("#")[0] for target in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in target]
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]


def test_a_benchmark_replaces_the_tables_after_its_mark_and_no_others():
    page = "| before |\n\nMARK\n| a |\n| 1 |\n\nText.\n\n| b |\n\n| after |\n"
    printed = "Title\n| a |\n| 2 |\n\n| c |\n"
    assert with_tables(page, page.index("MARK"), printed) == page.replace("1", "2").replace("| b |", "| c |")
    with pytest.raises(SystemExit, match="different numbers of tables"):
        with_tables(page, page.index("| after"), printed)


def test_each_marked_benchmark_exists():
    names = {mark[2] for page in PAGES for mark in MARK.finditer(page.read_text())}
    assert names and names <= {file.stem for file in ROOT.glob("benchmarks/*.py")}
