"""The kit's evaluations and compiles as MLflow runs."""

import json
import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from kit import context
from kit.redaction import Redactor, redact, redact_value
from kit.tracking.rows import Scores, assessments
from kit.tracking.session import current_session, flush
from kit.tracking.tables import write_table
from kit.tracking.text import storable, to_json

if TYPE_CHECKING:
    from kit.tracking.stores import Store, Stores

SUMMARY = "summary.md"  # The artifact that `kit ui` opens first.
MOST_WAITING_ASSESSMENTS = 1000

logger = logging.getLogger(__name__)


class TrackedRun:
    """Every method masks secrets, does nothing while tracking is off, and never raises because a store failed."""

    def __init__(self, store: Store | None = None, id: str | None = None, name: str | None = None) -> None:
        self.store, self.id, self.name = store, id, name
        self.status = "FINISHED"
        self._params: set[str] = set()
        self._tables: list[str] = []
        self._assessments: list[dict[str, Any]] = []
        self._lock = threading.Lock()

    def metrics(self, values: Mapping[str, float | None], step: int | None = None) -> None:
        """Numbers for the UI's charts. An unknown value (None) is left out."""
        if self.id:
            now, known = int(time.time() * 1000), {name: value for name, value in values.items() if value is not None}
            self._send("values", metrics=[(_key(name), float(value), now, step or 0) for name, value in known.items()])

    def params(self, values: Mapping[str, Any]) -> None:
        """Settings, with nested mappings flattened to `outer.inner`. MLflow keeps a name's first value."""
        if self.id and (new := {name: text for name, text in _labels(values).items() if name not in self._params}):
            self._params.update(new)
            self._send("values", params=list(new.items()))

    def table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Rows as an artifact that the UI shows as a table. They are streamed, never all held in memory."""
        if not self.id:
            return
        with self._artifact(name) as path, path.open("w", encoding="utf-8") as file:
            write_table(file, rows)
        self._tables.append(name)
        listing = json.dumps([{"path": table, "type": "table"} for table in self._tables])
        self._send("values", tags=[("mlflow.loggedArtifacts", listing)])

    def text(self, name: str, text: str) -> None:
        if self.id:
            # JSON is masked value by value, which keeps it valid.
            self._write(name, _masked_json(text) if name.endswith(".json") else redact(text))

    def json(self, name: str, value: Any) -> None:
        if self.id:
            self._write(name, json.dumps(redact_value(json.loads(to_json(value))), ensure_ascii=False, indent=2))

    def file(self, name: str, path: Path) -> None:
        """A file as it is, such as a model's weights."""
        if self.id:
            self._send("artifact", file=str(path), name=name)

    def figure(self, name: str, draw: Callable[[Any], object]) -> None:
        """A picture, which `draw` makes on the matplotlib `Figure` it is given."""
        if not self.id:
            return
        from matplotlib.figure import Figure
        from matplotlib.text import Text

        with self._artifact(name) as path:
            figure, redactor = Figure(layout="constrained"), Redactor()
            draw(figure)
            for label in figure.findobj(Text):
                label.set_text(redactor.text(label.get_text()))
            figure.savefig(path, format=path.suffix[1:] or "png")

    def prompt(self, name: str, instructions: str, message: str | None = None, reuse: bool = False) -> None:
        """Put instructions in the prompt registry, as a new version if they changed, and link them to this run.

        `message` describes a new version. With `reuse`, any earlier version of the same text serves.
        """
        if self.id and instructions:
            text, message = storable(redact(instructions)), message and storable(redact(message))
            self._send("prompt", name=redact(name), instructions=text, message=message, reuse=reuse)

    def assess(self, trace_id: str, scores: Scores, feedback: str | None, labels: Mapping[str, Any]) -> None:
        """Score a trace that has ended. MLflow's own call would wait for it to be stored."""
        found = [each.to_dictionary() | {"trace_id": trace_id} for each in assessments(scores, feedback, labels)]
        with self._lock:
            self._assessments += json.loads(storable(to_json(redact_value(found))))
        if len(self._assessments) >= MOST_WAITING_ASSESSMENTS:
            self._send_assessments()

    def link(self, page: str = "") -> str:
        """The address of a page of this run, such as "traces", from any other page of MLflow's UI."""
        link = run_link(self.store.experiment_id if self.store else "", self.id or "", page)
        # The UI keeps showing the open artifact when only the fragment changes. With a "?", it opens a new tab.
        return f"?{link}" if page.startswith("artifacts/") else link

    def trace_link(self, trace_id: str) -> str:
        return f"#/experiments/{self.store.experiment_id if self.store else ''}/traces?selectedEvaluationId={trace_id}"

    def describe(self, markdown: str) -> None:
        """The description on the run's page."""
        if self.id:
            self._send("values", tags=[("mlflow.note.content", storable(redact(markdown)))])

    def fail(self) -> None:
        self.status = "FAILED"

    def _send_assessments(self) -> None:
        with self._lock:
            waiting, self._assessments = self._assessments, []
        if waiting and self.store:
            flush()
            self.store.send("assessments", {"assessments": waiting})

    def _write(self, name: str, text: str) -> None:
        with self._artifact(name) as path:
            path.write_text(storable(text), encoding="utf-8", newline="")

    def _send(self, kind: str, **arguments: Any) -> None:
        if self.store:
            self.store.send(kind, {"run_id": self.id, **arguments})

    @contextmanager
    def _artifact(self, name: str) -> Iterator[Path]:
        """A path to write the artifact to. It is logged when the block ends."""
        parts = [part for part in PurePosixPath(redact(name)).parts if part not in ("/", "..")]
        with tempfile.TemporaryDirectory(prefix="kit-run-") as folder:
            try:
                yield (path := Path(folder, parts[-1]))
                self._send("artifact", file=str(path), name="/".join(parts))
            except Exception as error:  # Results that cost money must outlive a fault in recording them.
                logger.warning("%s was not recorded: %s", parts[-1], redact(str(error)))


@contextmanager
def run(
    name: str, params: Mapping[str, Any] | None = None, tags: Mapping[str, Any] | None = None
) -> Iterator[TrackedRun]:
    """An MLflow run for the block, a child of the enclosing one. Traces made in the block are linked to it."""
    if not (session := current_session()):
        yield TrackedRun()
        return
    from kit.tracking.provenance import provenance

    started = _start(session.stores, storable(redact(name)), _labels(provenance() | dict(tags or {})))
    started.params(params or {})
    try:
        with context.using(tracking_run=started):
            yield started
    except BaseException as error:
        started.status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        raise
    finally:
        session.writer.flush()
        started._send_assessments()
        started._send("end", status=started.status, end_time=int(time.time() * 1000))


def run_link(experiment_id: str, run_id: str, page: str = "") -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}/{page}".rstrip("/")


def _start(stores: Stores, name: str, tags: dict[str, str]) -> TrackedRun:
    """Only its store can give a run an id. So while a server is down, new runs begin in the local folder."""
    import mlflow

    outer, current = context.current().tracking_run, stores.current()
    store = (outer and outer.store) or current
    active = mlflow.active_run() if store is current else None
    parent = (outer and outer.id) or (active.info.run_id if active else None)

    def create(store: Store, parent: str | None) -> TrackedRun:
        labels = tags | ({"mlflow.parentRunId": parent} if parent else {})
        created = store.client.create_run(store.experiment_id, tags=labels, run_name=name)
        return TrackedRun(store, created.info.run_id, name)

    try:
        if not store.is_down():
            try:
                return create(store, parent)
            except Exception as error:
                if not store.may_pass(error):
                    raise
        return create(stores.local(), None)
    except Exception as error:
        logger.warning("The run %r is not recorded: %s", name, redact(str(error)))
        return TrackedRun()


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
