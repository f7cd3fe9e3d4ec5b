"""Rows from traces in a file, for a person to review."""

import os

import dspy

from kit.evaluation.data import examples
from kit.evaluation.export import append_rows, writable
from kit.evaluation.traces.columns import ABOUT, TRACE


def write_for_review(path: str | os.PathLike[str], rows: list[dspy.Example]) -> int:
    """Add the rows of traces that the file does not hold yet, and return how many. Edits made in it stay."""
    target = writable(path)
    known = {row[TRACE] for row in examples(target, inputs=TRACE)} if target.exists() and target.stat().st_size else ()
    inputs = dict.fromkeys(name for row in rows for name in row.inputs())
    labels = dict.fromkeys(name for row in rows for name in row if name not in ABOUT)
    columns = [*(inputs | labels), *ABOUT]
    return append_rows(target, ({name: row.get(name) for name in columns} for row in rows if row[TRACE] not in known))
