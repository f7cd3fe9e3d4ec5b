"""Rows from traces in a file, for a person to review."""

import os
from typing import NamedTuple

import dspy

from kit.evaluation.data import examples
from kit.evaluation.export import append_rows, writable
from kit.evaluation.traces.columns import ABOUT, TRACE
from kit.files import write_atomically
from kit.values import digest


class Written(NamedTuple):
    added: int
    outdated: list[str]  # Traces in the file whose feedback has changed since.


def write_for_review(path: str | os.PathLike[str], rows: list[dspy.Example]) -> Written:
    """Add the rows that the file has not had yet. Edits stay, and so do deletions until a row's feedback changes."""
    target = writable(path)
    record = target.with_name(f".{target.name}.added")  # A line for each row as it was added: its trace and a digest.
    is_begun = target.exists() and target.stat().st_size > 0
    present = {row[TRACE] for row in examples(target, inputs=TRACE)} if is_begun else set()
    had = set(record.read_text().splitlines()) if is_begun and record.exists() else set()
    lines = {row[TRACE]: f"{row[TRACE]} {digest(row)}" for row in rows}
    new = [row for row in rows if row[TRACE] not in present and lines[row[TRACE]] not in had]
    inputs = dict.fromkeys(name for row in rows for name in row.inputs())
    labels = dict.fromkeys(name for row in rows for name in row if name not in ABOUT)
    columns = [*(inputs | labels), *ABOUT]
    added = append_rows(target, ({name: row.get(name) for name in columns} for row in new))
    write_atomically(record, "".join(f"{line}\n" for line in sorted(had | {lines[row[TRACE]] for row in new})))
    recorded = present & {line.partition(" ")[0] for line in had}
    return Written(added, [trace for trace, line in lines.items() if trace in recorded and line not in had])
