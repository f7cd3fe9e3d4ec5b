"""Groups of rows that share a label or a column's value, so that an average cannot hide one of them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import dspy

from kit.errors import KitError
from kit.evaluation.traces.columns import labels_of
from kit.redaction import redact
from kit.values import plain

MOST_LABELS = 100
LONGEST_LABEL = 80
MOST_COLUMNS = 3
NO_VALUE = "(none)"

Names = str | Iterable[str] | None


class Group(NamedTuple):
    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value}"


def recur(counts: Counter[str]) -> bool:
    """Whether these values look like a closed set: they are short, and mostly repeat."""
    seen_once = sum(count == 1 for count in counts.values())
    return 3 * seen_once <= counts.total() and max(map(len, counts)) <= LONGEST_LABEL


def members(examples: Iterable[dspy.Example], columns: Sequence[str]) -> dict[Group, list[int]]:
    """The positions of each group's rows. A row whose cell lists several values is in the group of each."""
    found: dict[Group, list[int]] = {}
    for position, example in enumerate(examples):
        for column in columns:
            for value in _values(example.get(column)) or [NO_VALUE]:
                found.setdefault(Group(column, value), []).append(position)
    shown: dict[Group, list[int]] = {}
    for group in sorted(found, key=lambda group: (columns.index(group.column), group.value)):
        shown.setdefault(Group(group.column, redact(group.value)), []).extend(found[group])
    return shown


def group_columns(examples: Sequence[dspy.Example], group_by: Names = None) -> list[str]:
    """The named columns, or by default the labels that every row has and that are a closed set."""
    if group_by is None:
        return _closed_columns(examples)
    known = list(dict.fromkeys(name for example in examples for name in example))
    columns = _listed(group_by, "group_by")
    if unknown := [column for column in columns if column not in known]:
        raise KitError(f"There is no column {unknown[0]!r} to group by. The rows have: {', '.join(known)}.")
    return columns


def protected_groups(examples: Sequence[dspy.Example], columns: Sequence[str], protect: Names) -> list[Group]:
    """The groups named as VALUE, in one of `columns`, or as COLUMN=VALUE. Letter case does not matter."""
    chosen = []
    for name in _listed(protect or (), "protect"):
        column, equals, value = (part.strip() for part in name.partition("="))
        names_column = equals and any(column in example for example in examples)
        groups = members(examples, [column] if names_column else columns)
        wanted = (value if names_column else name.strip()).casefold()
        if not (found := [group for group in groups if group.value.casefold() == wanted]):
            known = f"The groups are {', '.join(map(str, groups)):.300}. " if groups else ""
            raise KitError(
                f"No row is in the group {name!r}, so it cannot be protected. {known}Name it as COLUMN=VALUE."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _listed(names: Any, option: str) -> list[str]:
    is_list = isinstance(names, Iterable) and not isinstance(names, str | Mapping)
    listed = list(names) if is_list else [names]
    if not all(isinstance(name, str) for name in listed):
        raise KitError(f"`{option}` must be a name or a list of names, not {names!r}.")
    return list(dict.fromkeys(listed))


def _closed_columns(examples: Sequence[dspy.Example]) -> list[str]:
    partitions: dict[tuple[int, ...], str] = {}  # A label and its number divide the rows alike, so one is enough.
    for column in labels_of(examples[0]) if examples else ():
        if any(example.get(column) in (None, "") for example in examples):
            continue
        cells = [tuple(_values(example[column])) for example in examples]
        counts = Counter(value for cell in cells for value in cell)
        is_record = any(value.startswith("{") for value in counts)  # Such as a tool's arguments.
        if 1 < len(counts) <= MOST_LABELS and recur(counts) and not is_record:
            numbers: dict[tuple[str, ...], int] = {}
            partitions.setdefault(tuple(numbers.setdefault(cell, len(numbers)) for cell in cells), column)
    return list(partitions.values())[:MOST_COLUMNS]


def _values(cell: Any) -> list[str]:
    """A tool call stands for its tool."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    cell = cell if isinstance(cell, str) else plain(cell)
    items = cell if isinstance(cell, list) else [cell]
    named = (item.get("name", item) if isinstance(item, dict) else item for item in items)
    return list(dict.fromkeys(text for item in named if item is not None and (text := " ".join(str(item).split()))))
