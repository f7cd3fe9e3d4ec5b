"""JSON and JSON Lines, which are read alike: people save either under both extensions."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kit.evaluation.formats.common import MAX_DEPTH, DataError, Record, match_key

_NEXT = re.compile(r"\S")


def json_records(path: Path, text: str, inputs: Sequence[str]) -> Iterator[Record]:
    documents = list(_documents(path, text))
    if len(documents) != 1:
        return iter(documents)
    rows = _rows(path, documents[0].fields, inputs)
    return (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _rows(path: Path, document: Any, inputs: Sequence[str]) -> list[Any]:
    """The rows of a file's only document: a list, an object that wraps one, or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _has_inputs(document, inputs):
        if (
            len(document) > 1
            and all(isinstance(value, list | dict) for value in document.values())
            and path.suffix.lower() == ".json"
        ):
            raise DataError(f"{path} seems to hold columns, not rows. Save a list of objects, one a row.")
        return [document]
    lists = [
        key for key, value in document.items() if isinstance(value, list) and value and _has_inputs(value[0], inputs)
    ]
    if len(lists) > 1:
        raise DataError(f"{path} holds several lists of rows: {', '.join(lists)}. Save each to its own file.")
    return document[lists[0]] if lists else [document]


def _has_inputs(value: Any, inputs: Sequence[str]) -> bool:
    return isinstance(value, dict) and {match_key(name) for name in inputs} <= {match_key(key) for key in value}


def _documents(path: Path, text: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while start := _NEXT.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A cut-off line is only noticed on the next one.
            where = error.lineno if path.suffix.lower() == ".json" else line
            raise DataError(f"{path}, line {where} is not valid JSON: {error.msg}. Mend or remove it.") from error
        except RecursionError:
            raise DataError(f"{path}, line {line} is nested past the limit of {MAX_DEPTH} levels.") from None
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}") from error
        yield Record(f"{path}, line {line}", document)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"an object has the key {key!r} twice. Remove one.")
        fields[key] = value
    return fields
