"""The kit's evaluations and compiles as MLflow runs."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from kit.redaction import Redactor, redact, redact_value
from kit.tracking import context
from kit.tracking.spans import storable, to_json

if TYPE_CHECKING:
    from kit.tracking.journal import Journal
    from kit.tracking.stores import Store


class Run:
    """Every method masks secrets, does nothing while tracking is off, and never raises because a store failed."""

    def __init__(self, journal: "Journal | None" = None) -> None:
        self._journal = journal
        self._params: set[str] = set()
        self._tables: list[str] = []
        self.status = "FINISHED"

    @property
    def id(self) -> str | None:
        return self._journal.run_id if self._journal else None

    def id_in(self, store: "Store") -> str | None:
        """The id to link a trace in `store` to. If traces have fallen back to the local store, the run follows."""
        if self._journal:
            self._journal.follow(store)
        return self.id

    def metrics(self, values: Mapping[str, float | None], step: int | None = None) -> None:
        """Numbers for the UI's charts. An unknown value (None) is left out."""
        if not self._journal:
            return
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        known = [
            Metric(_key(name), float(value), now, step or 0) for name, value in values.items() if value is not None
        ]
        self._journal.record(lambda client, run_id: client.log_batch(run_id, metrics=known))

    def params(self, values: Mapping[str, Any]) -> None:
        """Settings, with nested mappings flattened to `outer.inner`. MLflow keeps a name's first value."""
        if not self._journal:
            return
        from mlflow.entities import Param

        new = [Param(name, text) for name, text in _labels(values).items() if name not in self._params]
        self._params.update(param.key for param in new)
        self._journal.record(lambda client, run_id: client.log_batch(run_id, params=new))

    def table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Rows as an artifact that the UI shows as a table. They are streamed, never all held in memory."""
        if not self._journal:
            return
        with self._journal.artifact(name) as path, path.open("w", encoding="utf-8") as file:
            _write_table(file, rows)
        self._tables.append(name)
        listing = json.dumps([{"path": table, "type": "table"} for table in self._tables])
        self._journal.record(lambda client, run_id: client.set_tag(run_id, "mlflow.loggedArtifacts", listing))

    def text(self, name: str, text: str) -> None:
        if self._journal:
            # JSON is masked value by value, which keeps it valid.
            self._write(name, _masked_json(text) if name.endswith(".json") else redact(text))

    def json(self, name: str, value: Any) -> None:
        if self._journal:
            self._write(name, json.dumps(redact_value(json.loads(to_json(value))), ensure_ascii=False, indent=2))

    def figure(self, name: str, draw: Callable[[Any], object]) -> None:
        """A picture, which `draw` makes on the matplotlib `Figure` it is given."""
        if not self._journal:
            return
        from matplotlib.figure import Figure
        from matplotlib.text import Text

        with self._journal.artifact(name) as path:
            figure, redactor = Figure(layout="constrained"), Redactor()
            draw(figure)
            for label in figure.findobj(Text):
                label.set_text(redactor.text(label.get_text()))
            figure.savefig(path, format=path.suffix[1:] or "png")

    def prompt(self, name: str, instructions: str) -> None:
        """Put instructions in the prompt registry, as a new version if they changed, and link them to this run."""
        if self._journal and instructions:
            from kit.tracking.prompts import register

            self._journal.record(partial(register, name=redact(name), instructions=storable(redact(instructions))))

    def describe(self, markdown: str) -> None:
        """The description on the run's page."""
        if self._journal:
            text = storable(redact(markdown))
            self._journal.record(lambda client, run_id: client.set_tag(run_id, "mlflow.note.content", text))

    def fail(self) -> None:
        self.status = "FAILED"

    def _write(self, name: str, text: str) -> None:
        assert self._journal
        with self._journal.artifact(name) as path:
            path.write_text(storable(text), encoding="utf-8", newline="")


@contextmanager
def run(name: str, params: Mapping[str, Any] | None = None, tags: Mapping[str, Any] | None = None) -> Iterator[Run]:
    """An MLflow run for the block, a child of the enclosing one. Traces made in the block are linked to it."""
    if not (session := context.session):
        yield Run()
        return
    from kit.tracking.journal import Journal
    from kit.tracking.provenance import provenance

    outer = context.current_run.get()
    labels = _labels(provenance() | dict(tags or {}))
    with tempfile.TemporaryDirectory(prefix="kit-run-") as folder:
        journal = Journal(
            session.stores, storable(redact(name)), labels, outer._journal if outer else None, Path(folder)
        )
        started = Run(journal)
        started.params(params or {})
        token = context.current_run.set(started)
        try:
            yield started
        except BaseException as error:
            started.status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
            raise
        finally:
            context.current_run.reset(token)
            session.writer.flush()
            journal.record(lambda client, run_id: client.set_terminated(run_id, started.status))


def _key(name: str) -> str:
    """A name that MLflow accepts: few symbols, and nothing that reads as a path to elsewhere."""
    parts = re.sub(r"[^\w.\- /]", "_", redact(name))[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")


def _labels(values: Mapping[str, Any]) -> dict[str, str]:
    return {_key(name): storable(text)[:5000] for name, text in _flatten(redact_value(json.loads(to_json(values))))}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else to_json(value)


def _masked_json(text: str) -> str:
    try:
        return Redactor().json(text)
    except ValueError:
        return redact(text)


def _write_table(file: IO[str], rows: Iterable[Mapping[str, Any]]) -> None:
    redactor = Redactor()
    columns: dict[str, None] = {}
    # The columns are known only after the last row, so the rows wait in a file.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
        for row in rows:
            line = storable(redactor.json(_row_json(row)))
            columns.update(dict.fromkeys(json.loads(line)))
            waiting.write(line + "\n")
        waiting.seek(0)
        file.write(f'{{"columns": {to_json(list(columns))}, "data": [')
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
