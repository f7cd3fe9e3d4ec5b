"""What every format shares: the limits, and how column names are matched."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kit.errors import KitError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_DEPTH = 100


class DataError(KitError):
    """A data file or row that cannot be read as it stands."""


class Record(NamedTuple):
    place: str
    """Where a person would look for it, such as "train.csv, line 7"."""
    fields: Any


@lru_cache(maxsize=4096)
def field_name(column: str) -> str:
    """The attribute that a column becomes: "Gold Answer" is `gold_answer`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


@lru_cache(maxsize=4096)
def match_key(column: str) -> str:
    """Equal for names that differ only in case and in how words are joined."""
    return re.sub(r"(?<=[^_])_+(?=[^_])", "", field_name(column))


def is_blank(value: Any) -> bool:
    """None, an empty cell, or the NaN that pandas puts for one."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def missing_column(place: str, wanted: Iterable[str], found: Iterable[str]) -> DataError:
    columns = [column for column in found if column.strip()]
    keys = {match_key(column) for column in columns}
    missing = ", ".join(repr(name) for name in wanted if match_key(name) not in keys)
    present = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    return DataError(f"{place} has no column {missing}. Its columns are: {present}. Rename one, or change the inputs.")


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{path} holds more than the limit of {MAX_BYTES // 2**20} MB. Use a sample of it.")


def check_row_count(count: int, source: object) -> None:
    if count > MAX_ROWS:
        raise DataError(f"{source} holds more than the limit of {MAX_ROWS:,} rows. Use a sample of it.")
