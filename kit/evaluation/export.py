"""Writing rows as CSV, TSV, JSON or JSONL, and adding rows to a data file that someone else keeps."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from kit.evaluation.formats.common import DataError, check_size, match_key
from kit.evaluation.formats.delimited import SEPARATORS, Delimited, as_text_cell
from kit.evaluation.formats.documents import json_records
from kit.evaluation.formats.tables import header_rank, table_records
from kit.files import read_text, write_atomically
from kit.values import plain

Rows = list[dict[str, Any]]


def write_rows(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace the file with these rows, in the format of its extension."""
    target = writable(path)
    write_atomically(target, _render(target, _plain(rows)))


def append_rows(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> int:
    """Add the rows that the file does not hold yet, and return how many.

    A table keeps its separator, encoding, titles and column order; a field that it lacks becomes a last column.
    """
    target, new = writable(path).resolve(), _plain(rows)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            content, added = _extended(target, new)
            if added:
                write_atomically(target, content)
    except OSError as error:
        raise DataError(f"Cannot add rows to {target}: {error.strerror}. Choose a writable file.") from error
    return added


def writable(path: str | os.PathLike[str]) -> Path:
    """The path, if rows can be written in its format: a command checks this before it spends anything."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".csv", ".tsv", ".json", ".jsonl"):
        raise DataError(f"Cannot write rows to {target}. Name a .csv, .tsv, .json or .jsonl file.")
    return target


def _plain(rows: Iterable[Mapping[str, Any]]) -> Rows:
    return [plain(dict(row), not_finite="null") for row in rows]


def _render(path: Path, rows: Rows) -> bytes:
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _encoded(_json_lines(rows), "utf-8")
    if suffix == ".json":
        return _encoded(json.dumps(rows, ensure_ascii=False, indent=2) + "\n", "utf-8")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    grid = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    text = _delimited(grid, SEPARATORS[suffix][0], "\r\n")
    # Excel takes UTF-8 for the local code page unless the file starts with a byte-order mark.
    return _encoded(text, "utf-8" if text.isascii() else "utf-8-sig")


def _extended(path: Path, rows: Rows) -> tuple[bytes, int]:
    if path.exists():
        check_size(path, path.stat().st_size)
    if not rows or not path.exists() or not read_text(path)[0].strip():
        rows = _unseen(rows, [])
        return _render(path, rows), len(rows)
    return _extended_table(path, rows) if path.suffix.lower() in SEPARATORS else _extended_json(path, rows)


def _extended_json(path: Path, rows: Rows) -> tuple[bytes, int]:
    text, _ = read_text(path)
    old = [record.fields for record in json_records(path, text, [])]
    is_list = text.lstrip().startswith("[")
    if not all(isinstance(row, dict) for row in old) or (path.suffix.lower() == ".json" and not is_list):
        raise DataError(f"Cannot add rows to {path}: it is not a list of objects. Name another file.")
    rows = _unseen(_respelled(rows, (name for row in old for name in row)), old)
    if is_list:
        return _render(path.with_suffix(".json"), old + rows), len(rows)
    return _encoded(_ended(text, "\n") + _json_lines(rows), "utf-8"), len(rows)


def _extended_table(path: Path, rows: Rows) -> tuple[bytes, int]:
    fields = list(dict.fromkeys(name for row in rows for name in row))
    table = Delimited.open(path, fields)
    if not header_rank(table.header, fields)[0]:
        raise DataError(f"{path} has none of the columns {', '.join(fields)}. Name another file.")
    header, *lines = table.lines()
    old = [record.fields for record in table_records(header, lines, [], f"{path}, line")]
    columns = [cell.strip() for cell in header.cells]
    rows = _unseen(_respelled(rows, columns), old)
    extra = list(dict.fromkeys(name for row in rows for name in row if name not in columns and _cell(row[name])))
    grid = [[_cell(row.get(name)) for name in columns + extra] for row in rows]
    kept, newline = table.text, "\r\n" if "\r\n" in table.text else "\n"
    if extra:
        kept = "".join(islice(io.StringIO(table.text, newline=""), header.number - 1))
        blanks = [""] * (len(columns) + len(extra))
        grid = [header.cells + extra, *((line.cells + blanks)[: len(blanks)] for line in lines), *grid]
    text = _ended(kept, newline) + _delimited(grid, table.separator, newline)
    fits = text.encode(table.encoding, "replace").decode(table.encoding) == text
    # ASCII is reported as a code page, which new accents should not be written in.
    keep_encoding = fits and (text.isascii() or not path.read_bytes().isascii())
    return _encoded(text, table.encoding if keep_encoding else "utf-8-sig"), len(rows)


def _respelled(rows: Rows, columns: Iterable[str]) -> Rows:
    spelling = {match_key(column): column for column in columns}
    return [{spelling.setdefault(match_key(name), name): value for name, value in row.items()} for row in rows]


def _unseen(rows: Rows, old: Rows) -> Rows:
    """The rows that say something new. One that repeats an old row in all of its own fields does not."""
    seen: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    fresh: Rows = []
    for row in rows:
        names = tuple(sorted(row))
        if names not in seen:
            seen[names] = {_signature(other, names) for other in old + fresh}
        if _signature(row, names) not in seen[names]:
            fresh.append(row)
            for other_names, signatures in seen.items():
                signatures.add(_signature(row, other_names))
    return fresh


def _signature(row: dict[str, Any], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(_cell(row.get(name)).strip() for name in names)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _delimited(grid: Iterable[Sequence[str]], separator: str, newline: str) -> str:
    """Text is quoted wherever a spreadsheet in another locale might split it and find a formula in the rest."""
    lines = []
    for cells in grid:
        risky = any(mark in cell for cell in cells for mark in ",;\t\r\n" if mark != separator)
        line = io.StringIO()
        quoting: Any = csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
        csv.writer(line, delimiter=separator, lineterminator=newline, quoting=quoting).writerow(
            map(as_text_cell, cells)
        )
        lines.append(line.getvalue())
    return "".join(lines)


def _json_lines(rows: Rows) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _ended(text: str, newline: str) -> str:
    return text if not text or text.endswith(("\n", "\r")) else text + newline


def _encoded(text: str, encoding: str) -> bytes:
    # Half of a surrogate pair, from a reply cut short, has no encoding of its own.
    return text.encode(encoding, "backslashreplace")
