"""`kit.examples`: labelled rows from a file or an iterable, as `dspy.Example`s."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dspy

from kit.evaluation.formats.common import (
    MAX_DEPTH,
    DataError,
    Record,
    check_row_count,
    check_size,
    field_name,
    is_blank,
    match_key,
    missing_column,
)
from kit.evaluation.formats.delimited import SEPARATORS, read_delimited
from kit.evaluation.formats.documents import json_records
from kit.evaluation.formats.workbooks import read_parquet, read_workbook
from kit.evaluation.traces.columns import as_written, is_from_trace
from kit.files import read_text
from kit.tracking.scorers import is_dataset

_NO_INPUTS = 'Say which columns go to the graph, such as inputs="question".'


class Example(dspy.Example):
    """An example whose fields also answer to other spellings, such as the header's own."""

    def _spelling(self, key: Any) -> Any:
        if key in self._store or not isinstance(key, str):
            return key
        return next((name for name in self._store if match_key(name) == match_key(key)), key)

    def __getattr__(self, key: str) -> Any:
        return super().__getattr__(key if key.startswith("__") else self._spelling(key))

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._spelling(key))

    def __contains__(self, key: str) -> bool:
        return super().__contains__(self._spelling(key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._spelling(key), default)


def examples(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Any,
    *,
    inputs: str | Iterable[str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> list[dspy.Example]:
    """Read CSV, TSV, JSON, JSONL, xlsx, Parquet, an MLflow evaluation data set or any iterable of mappings.

    `inputs` names the columns that go to the graph, under exactly those names. The other columns are labels, in
    lower case with underscores. Cells of a table stay text. `sheet` chooses a workbook's sheet, and `encoding`
    overrides the detected one. Records in MLflow's form have their own inputs, and their expectations are labels.
    """
    names = [inputs] if isinstance(inputs, str) else list(inputs or ())
    if (inputs is not None and not names) or not all(isinstance(name, str) and name.strip() for name in names):
        raise DataError(f'inputs must name one or more columns, such as inputs="question", not {inputs!r}.')
    if not isinstance(source, str | os.PathLike):
        return _collect(_iterable_records(source), names, "The data")
    path = Path(source).expanduser()
    try:
        check_size(path, path.stat().st_size)
        return _collect(_file_records(path, names, sheet, encoding), names, str(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def _file_records(path: Path, inputs: Sequence[str], sheet: str | None, encoding: str | None) -> Iterable[Record]:
    suffix = path.suffix.lower()
    if not inputs and suffix in (*SEPARATORS, ".xlsx", ".xlsm"):
        raise DataError(_NO_INPUTS)
    if suffix in SEPARATORS:
        return read_delimited(path, inputs, encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        text = read_text(path, encoding)[0]
        check_row_count(text.count("\n{"), path)  # Counting JSON lines is far quicker than reading them.
        return json_records(path, text, inputs)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, inputs, sheet)
    if suffix == ".parquet":
        return read_parquet(path)
    raise DataError(f"Cannot tell the format of {path}. Give a .csv, .tsv, .json, .jsonl, .xlsx or .parquet file.")


def _iterable_records(source: Any) -> Iterable[Record]:
    if is_dataset(source):
        source = source.to_df().to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable) or hasattr(source, "iterrows"):
        raise DataError(
            f"The data must be a path or an iterable of mappings, one a row, not a {type(source).__name__}. "
            'For a DataFrame, pass frame.to_dict("records").'
        )
    return (Record(f"Row {number}", row) for number, row in enumerate(source, 1))


def _collect(records: Iterable[Record], inputs: Sequence[str], source: str) -> list[dspy.Example]:
    found = []
    for record in records:
        record, names = _flattened(record, inputs)
        fields = _fields(record, {match_key(name): name for name in names})
        fields, names = as_written(fields, names, record.place) if is_from_trace(fields) else (fields, names)
        found.append(Example(fields).with_inputs(*names))
        check_row_count(len(found), source)
    if not found:
        raise DataError(f"{source} holds no rows. Add at least one.")
    return found


def _flattened(record: Record, inputs: Sequence[str]) -> tuple[Record, Sequence[str]]:
    """One of MLflow's records as columns, with the names of its inputs. Any other as it is."""
    row = record.fields
    own = row.get("inputs") if isinstance(row, Mapping) else None
    if not isinstance(own, Mapping) or any(match_key(name) in map(match_key, map(str, row)) for name in inputs):
        if not inputs:
            raise DataError(_NO_INPUTS)
        return record, inputs
    tags, labels = (part if isinstance(part := row.get(key), Mapping) else {} for key in ("tags", "expectations"))
    if both := own.keys() & labels.keys():
        raise DataError(f"{record.place} has {both.pop()!r} as an input and as an expectation. Rename one.")
    groups = {name: value for name, value in tags.items() if not name.startswith("mlflow.")}
    return Record(record.place, {**own, **groups, **labels} | dict(own)), inputs or list(own)


def _fields(record: Record, inputs: Mapping[str, str]) -> dict[str, Any]:
    place, row = record
    if not isinstance(row, Mapping | dspy.Example):
        raise DataError(f"{place} is {row!r:.60}, not an object with named fields.")
    fields: dict[str, Any] = {}
    for column, value in row.items():
        name = inputs.get(match_key(str(column))) or field_name(str(column))
        if name in fields:
            raise DataError(f"{place} has more than one column {name!r}. Rename or remove one.")
        fields[name] = value
    if any(name not in fields for name in inputs.values()):
        raise missing_column(place, inputs.values(), map(str, row))
    if all(is_blank(fields[name]) for name in inputs.values()):
        raise DataError(
            f"{place} has nothing under {' or '.join(map(repr, inputs.values()))}. Fill it in or remove the row."
        )
    _check_depth(fields, place)
    return fields


def _check_depth(fields: dict[str, Any], place: str) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = list({id(child): child for child in children if isinstance(child, dict | list)}.values())
        if not level:
            return
    raise DataError(f"{place} is nested past the limit of {MAX_DEPTH} levels.")
