"""Measure again, and rewrite the tables in docs/: `python -m benchmarks [NAME ...]`, such as `tracing`.

A page marks a benchmark with `<!-- python -m benchmarks.NAME ARGUMENTS -->`. The tables that it prints replace as many
tables after the mark. Run it on an idle machine, then check the sentences that quote a figure.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MARK = re.compile(r"<!-- python -m benchmarks\.((\w+).*?) -->")
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def with_tables(text: str, start: int, printed: str) -> str:
    tables = TABLE.findall(printed)
    rest, replaced = TABLE.subn(lambda _: tables.pop(0), text[start:], count=len(tables))
    if tables or not replaced:
        raise SystemExit(f"The page and the benchmark have different numbers of tables. It printed:\n{printed}")
    return text[:start] + rest


def main(names: list[str]) -> None:
    marks = [(page, mark) for page in sorted(ROOT.glob("docs/*.md")) for mark in MARK.finditer(page.read_text())]
    known = dict.fromkeys(mark[2] for _, mark in marks)
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"No page has a benchmark named {unknown[0]}. Choose from: {', '.join(known)}.")
    for page, mark in marks:
        if mark[2] in (names or known):
            print(f"{page.name}: {mark[1]}", flush=True)
            command = [sys.executable, "-m", *f"benchmarks.{mark[1]}".split()]
            printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
            print(printed, flush=True)
            text = page.read_text()
            page.write_text(with_tables(text, text.index(mark[0]), printed))


if __name__ == "__main__":
    main(sys.argv[1:])
