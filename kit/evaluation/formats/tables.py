"""Grids of text cells, from a CSV file or a sheet: finding the header and naming each row's cells."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kit.bridge.cells import cell as marked
from kit.evaluation.formats.common import DataError, Record, match_key, missing_column

HEADER_SEARCH_ROWS = 100


class Line(NamedTuple):
    number: int
    cells: list[str]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_rank(line: Line, wanted: Sequence[str]) -> tuple[int, bool]:
    """Higher for a likelier header: it names the wanted columns and, unlike a title, has several cells."""
    keys = {match_key(cell) for cell in line.cells}
    return sum(match_key(name) in keys for name in wanted), filled(line.cells) > 1


def find_header(lines: Iterable[Line], wanted: Sequence[str]) -> Line:
    return max(lines, key=lambda line: header_rank(line, wanted), default=Line(1, []))


def table_records(header: Line, lines: Iterable[Line], inputs: Sequence[str], place: str) -> Iterator[Record]:
    """The rows under the header. `place` is what stands before a line's number in a message."""
    if header_rank(header, inputs)[0] < len(inputs):
        raise missing_column(f"{place} {header.number}", inputs, header.cells)
    columns = {index: cell.strip() for index, cell in enumerate(header.cells) if cell.strip()}
    refuse_repeats(list(columns.values()), f"{place} {header.number}")
    for line in lines:
        if line.number > header.number and filled(line.cells) and line.cells != header.cells:
            where = f"{place} {line.number}"
            _check_shape(line.cells, columns, where)
            yield Record(where, {name: marked(line.cells[index]) for index, name in columns.items()})


def refuse_repeats(columns: list[str], place: str) -> None:
    seen = set()
    for column in columns:
        if match_key(column) in seen:
            raise DataError(f"{place} has more than one column {column!r}. Rename or remove one.")
        seen.add(match_key(column))


def _check_shape(cells: list[str], columns: dict[int, str], place: str) -> None:
    for index, name in columns.items():
        if index >= len(cells):
            raise DataError(f"{place} ends before the column {name!r}. Complete the row or remove it.")
    # Unnamed columns on the left are margins, or the row numbers that pandas and R write.
    for index in range(min(columns), len(cells)):
        if index not in columns and cells[index].strip():
            raise DataError(
                f"{place} has a value under no column name: {cells[index]!r:.60}. "
                "Name the column, or put quotes around a value that holds the separator."
            )
