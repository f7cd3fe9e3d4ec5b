"""Excel workbooks and Parquet files."""

import datetime
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from kit.evaluation.formats.common import DataError, Record, check_size, is_blank
from kit.evaluation.formats.sheet_xml import column_number, odd_cells
from kit.evaluation.formats.tables import (
    HEADER_SEARCH_ROWS,
    Line,
    find_header,
    header_rank,
    refuse_repeats,
    table_records,
)

MAX_CELLS = 20_000_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')


def read_workbook(path: Path, inputs: Sequence[str], sheet: str | None) -> Iterator[Record]:
    sheets = _read_sheets(path)
    if sheet is not None and sheet not in sheets:
        raise DataError(f"{path} has no sheet {sheet!r}. Its sheets are: {', '.join(sheets)}.")
    headers = {name: find_header(sheets[name][:HEADER_SEARCH_ROWS], inputs) for name in ([sheet] if sheet else sheets)}
    fitting = [name for name, header in headers.items() if header_rank(header, inputs)[0] == len(inputs)]
    if len(fitting) > 1:
        raise DataError(f"{path} has these columns on several sheets: {', '.join(fitting)}. Choose one with sheet=.")
    name = max(headers, key=lambda name: header_rank(headers[name], inputs))
    if fitting:
        _mend_odd_cells(path, name, headers[name], sheets[name])
    return table_records(headers[name], sheets[name], inputs, f"{path}, sheet {name}, row")


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups))
            # pandas stores its row numbers as a column.
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            refuse_repeats(names, str(path))
            batches = (batch.select(names).to_pylist(maps_as_pydicts="strict") for batch in file.iter_batches())
            for number, row in enumerate(chain.from_iterable(batches), 1):
                if not all(map(is_blank, row.values())):
                    yield Record(f"{path}, row {number}", row)
    except (pyarrow.ArrowException, KeyError) as error:  # The second, for a map that has a key twice.
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error


def _mend_odd_cells(path: Path, sheet: str, header: Line, lines: list[Line]) -> None:
    """Restore a code's leading zeros, and refuse a cell under a column's name that would be read as empty."""
    named = {index for index, cell in enumerate(header.cells) if cell.strip()}
    try:
        odd = [cell for cell in odd_cells(path, sheet) if cell.row > header.number]
    except (KeyError, ParseError) as error:
        raise DataError(f"Cannot read {path} as a workbook: {error}. Save it again as .xlsx.") from error
    for row, column, fault, width in odd:
        if (index := column_number(column) - 1) not in named:
            continue
        if fault:
            raise DataError(f"{path}, sheet {sheet}, cell {column}{row} {fault}.")
        if row <= len(lines) and (cells := lines[row - 1].cells)[index].isdigit():
            cells[index] = cells[index].zfill(width)


def _read_sheets(path: Path) -> dict[str, list[Line]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _check_extent(path)
        with CalamineWorkbook.from_path(path) as book:
            return {name: _lines(book.get_sheet_by_name(name, load_merged_cells=True)) for name in book.sheet_names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path} as a workbook: {error}. Save it as .xlsx with no password.") from error


def _lines(sheet: Any) -> list[Line]:
    grid = [[_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A label merged down over several rows is stored in the first alone, but belongs to each.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return [Line(number, cells) for number, cells in enumerate(grid, 1)]


def _check_extent(path: Path) -> None:
    """A sheet is loaded as a full rectangle, so one far-off cell in a small file could exhaust memory."""
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
        for member in (name for name in archive.namelist() if "worksheets/" in name):
            rows, letters = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(member)):
                rows = max(rows, int(cell[2]))
                letters.add(cell[1])
            last = max(letters, key=lambda column: (len(column), column), default=b"A")
            if rows * column_number(last.decode()) > MAX_CELLS:
                raise DataError(
                    f"{path} has a sheet that reaches {last.decode()}{rows}, past the limit of {MAX_CELLS:,} cells. "
                    "Delete stray cells, or use a sample."
                )


def _text(cell: Any) -> str:
    """A cell as text, so that a sheet and its CSV give the same examples."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)
