"""CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kit.evaluation.formats.common import MAX_BYTES, DataError, Record, check_row_count
from kit.evaluation.formats.tables import HEADER_SEARCH_ROWS, Line, filled, find_header, header_rank, table_records
from kit.files import read_text

SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d*\.?\d+(?:[eE][+-]?\d+)?")


def as_text_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Reading takes it off again."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def from_text_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_text_cell(cell[1:]) == cell else cell


@dataclass(frozen=True)
class Delimited:
    path: Path
    text: str
    encoding: str
    separator: str
    header: Line

    @classmethod
    def open(cls, path: Path, wanted: Sequence[str], encoding: str | None = None) -> Delimited:
        """Take the separator under which some line best names the wanted columns."""
        text, encoding = read_text(path, encoding)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
        headers = {mark: find_header(_opening(text, mark), wanted) for mark in SEPARATORS[path.suffix.lower()]}
        best = max(headers, key=lambda mark: (header_rank(headers[mark], wanted)[0], filled(headers[mark].cells)))
        with suppress(csv.Error):  # Counting rows is far quicker than reading them; `lines` explains any error.
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=best, strict=True)
            check_row_count(sum(map(any, rows)) - headers[best].number, path)
        return cls(path, text, encoding, best, headers[best])

    def lines(self) -> Iterator[Line]:
        """The header and what follows it."""
        # Spaces around a value belong to it, unless the header shows that the writer pads the separators.
        padded = self._pads_separators()
        source = islice(io.StringIO(self.text, newline=""), self.header.number - 1, None)
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=padded, strict=True)
        number = self.header.number
        try:
            for cells in reader:
                yield Line(number, [from_text_cell(cell.strip(" ") if padded else cell) for cell in cells])
                number = self.header.number + reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{self.path}, line {number} has a stray or unclosed quote ({error}). "
                'Put quotes around the whole value, and write each quote inside it as "".'
            ) from error

    def _pads_separators(self) -> bool:
        later = [cell for cell in self.header.cells[1:] if cell.strip()]
        return bool(later) and all(cell.startswith(" ") for cell in later)


def read_delimited(path: Path, inputs: Sequence[str], encoding: str | None) -> Iterator[Record]:
    lines = Delimited.open(path, inputs, encoding).lines()
    header = next(lines, None)
    return table_records(header, lines, inputs, f"{path}, line") if header else iter(())


def _opening(text: str, separator: str) -> list[Line]:
    """The first lines, read leniently, since the separator is only a guess."""
    reader = csv.reader(io.StringIO(text[: 2**20], newline=""), delimiter=separator)
    lines, number = [], 1
    with suppress(csv.Error):
        for cells in islice(reader, HEADER_SEARCH_ROWS):
            lines.append(Line(number, [cell.replace('"', "") for cell in cells]))
            number = reader.line_num + 1
    return lines
