"""Which fields hold a class label, and ordering rows so that every label has its share."""

import enum
import typing
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from kit.evaluation.groups import MOST_LABELS, recur
from kit.evaluation.traces.columns import ABOUT, is_from_trace

Tag = tuple[str, str]  # A field and its value.


def label_fields(rows: Sequence[Any], signatures: Iterable[Any]) -> list[str]:
    """The fields that hold a class: a signature says so, or their values are short and mostly repeat."""
    closed = {name for s in signatures for name, info in s.output_fields.items() if _is_closed(info.annotation)}
    values: dict[str, Counter[str]] = {}
    for row in rows:
        for name, value in row.items():
            if not (name in ABOUT and is_from_trace(row)):
                values.setdefault(name, Counter())[str(value)] += 1
    return [name for name, counts in values.items() if len(counts) <= MOST_LABELS and (name in closed or recur(counts))]


def tags_of(fields: Any, names: Iterable[str]) -> tuple[Tag, ...]:
    return tuple((name, str(fields[name])) for name in names if name in fields)


def _is_closed(annotation: Any) -> bool:
    is_enum = isinstance(annotation, type) and issubclass(annotation, enum.Enum)
    return is_enum or annotation is bool or typing.get_origin(annotation) is typing.Literal


def interleave[Item: Hashable](rows: Iterable[Item], kind: Callable[[Item], Hashable]) -> list[Item]:
    """Reorder rows so that every stretch from the start holds each kind in about its true share."""
    groups: dict[Hashable, list[Item]] = {}
    for row in rows:
        groups.setdefault(kind(row), []).append(row)
    places = {
        row: (place + (number + 1) * 0.618 % 1) / len(group)  # The offset spreads out the groups of one row.
        for number, group in enumerate(groups.values())
        for place, row in enumerate(group)
    }
    return sorted(places, key=places.__getitem__)
