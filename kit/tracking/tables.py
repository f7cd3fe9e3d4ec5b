"""Rows in the format that MLflow's UI shows as a table."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

from kit.redaction import Redactor
from kit.tracking.text import storable, to_json


def write_table(file: IO[str], rows: Iterable[Mapping[str, Any]]) -> None:
    redactor = Redactor()
    columns: dict[str, None] = {}
    # The columns are known only after the last row, so the rows wait in a file.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
        for row in rows:
            line = storable(redactor.json(_row_json(row)))
            columns.update(dict.fromkeys(json.loads(line)))
            waiting.write(line + "\n")
        waiting.seek(0)
        file.write(f'{{"columns": {to_json(_headers(columns))}, "data": [')
        for number, line in enumerate(waiting):
            row = json.loads(line, parse_constant=lambda _: None)  # A browser cannot read NaN.
            file.write(("," if number else "") + "\n" + to_json([row.get(column) for column in columns]))
        file.write("\n]}\n")


def _row_json(row: Mapping[str, Any]) -> str:
    whole = to_json(row)
    if whole.startswith("{"):
        return whole
    # A cell has no JSON form. Only that cell becomes text.
    return to_json({str(name): json.loads(to_json(value)) for name, value in row.items()})


def _headers(columns: Mapping[str, None]) -> list[str]:
    """The UI reads a dot in a column's name as a path, and shows every cell as empty."""
    headers: list[str] = []
    for column in columns:
        header = column.replace(".", " ")
        while header != column and (header in columns or header in headers):
            header += "_"
        headers.append(header)
    return headers
