"""Reading back what a run recorded."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking import context
from kit.tracking.session import flush

if TYPE_CHECKING:
    from mlflow.entities import RunInfo, Trace

    from kit.tracking.stores import Store


def read_artifact(run: str, name: str) -> str:
    """The text of an artifact. `run` is a run's name (the latest of that name) or the start of its id."""
    stores = _searchable()
    from mlflow import MlflowException

    try:
        store, info = _find(run, [each for store in stores for each in _runs(store)])
        with tempfile.TemporaryDirectory() as folder:
            if name not in {file.path for file in store.client.list_artifacts(info.run_id, name.rpartition("/")[0])}:
                raise KitError(
                    f"The run {info.run_name} ({info.run_id[:8]}) has no {name}. Name a run that recorded it."
                )
            return Path(store.client.download_artifacts(info.run_id, name, folder)).read_text(encoding="utf-8")
    except MlflowException as error:
        raise KitError(redact(f"Cannot read the run {run!r}: {error}")) from None


def read_trace(trace_id: str) -> "Trace":
    """A finished trace, such as a row's, from wherever it was stored."""
    stores = _searchable()
    from mlflow import MlflowException

    flush()
    for store in stores:
        with suppress(MlflowException):
            return store.client.get_trace(trace_id, display=False)
    raise KitError(f"No stored trace has the id {trace_id!r}. Give the id of a trace that has ended.")


def _searchable() -> "list[Store]":
    if not context.session:
        raise KitError("Tracking is off, so there is nothing to read. Call kit.track() first.")
    return context.session.stores.searchable()


def _runs(store: "Store") -> "Iterator[tuple[Store, RunInfo]]":
    client, token = store.client, None
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    while True:
        page = client.search_runs(experiments, page_token=token)
        yield from ((store, run.info) for run in page)
        if not (token := page.token):
            return


def _find(wanted: str, runs: "list[tuple[Store, RunInfo]]") -> "tuple[Store, RunInfo]":
    runs.sort(key=lambda pair: pair[1].start_time, reverse=True)
    named = [(store, info) for store, info in runs if info.run_name == wanted]
    ours = [(store, info) for store, info in named if info.experiment_id == store.experiment.experiment_id]
    matches = (ours or named)[:1] or [(store, info) for store, info in runs if info.run_id.startswith(wanted.lower())]
    if len(matches) == 1 and wanted:
        return matches[0]
    listing = ", ".join(f"{info.run_id[:8]} ({info.run_name})" for _, info in (matches or runs)[:5]) or "none"
    if matches:
        raise KitError(f"{wanted!r} starts the ids of {len(matches)} runs: {listing}. Give more of the id.")
    raise KitError(f"No run has the name {wanted!r} or an id that starts so. The latest runs: {listing}.")
