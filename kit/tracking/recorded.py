"""Reading back what a run recorded. With tracking off, from where `kit.track()` would record, and changing nothing."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.environment import MLFLOW_DEFAULTS, environment_defaults
from kit.tracking.location import DATABASE, DEFAULT_FOLDER, default_experiment, sqlite_uri
from kit.tracking.session import current_session, flush

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo, Trace

EXPERIMENTS_A_SEARCH = 100  # The most that Databricks takes.


class _Found(NamedTuple):
    client: MlflowClient
    info: RunInfo
    is_ours: bool  # It is in this project's experiment.


def read_artifact(run: str, name: str) -> str:
    """The text of an artifact. `run` is a run's name (the latest of that name) or the start of its id."""
    with _clients() as clients, tempfile.TemporaryDirectory() as folder:
        client, info, _ = _find(run, [found for client in clients for found in _runs(client)])
        if name not in {file.path for file in client.list_artifacts(info.run_id, name.rpartition("/")[0])}:
            raise KitError(f"The run {info.run_name} ({info.run_id[:8]}) has no {name}. Name a run that recorded it.")
        return Path(client.download_artifacts(info.run_id, name, folder)).read_text(encoding="utf-8")


def read_trace(trace_id: str) -> Trace:
    """A finished trace, such as a row's, from wherever it was stored."""
    flush()
    with _clients() as clients:
        from mlflow import MlflowException

        for client in clients:
            with suppress(MlflowException):
                return client.get_trace(trace_id, display=False)
    raise KitError(f"No stored trace has the id {trace_id!r}. Give the id of a trace that has ended.")


@contextmanager
def _clients() -> Iterator[list[MlflowClient]]:
    """One for each store that may hold this project's runs and can be asked now."""
    stores = session.stores if (session := current_session()) else None
    folder = stores.directory if stores else Path(DEFAULT_FOLDER).resolve()
    chosen = os.environ.get("MLFLOW_TRACKING_URI")
    if stores:
        (store := stores.current()).resend()
        chosen = None if store.is_down() else store.uri
    local = sqlite_uri(folder) if (folder / DATABASE).exists() else None
    if not (uris := [uri for uri in dict.fromkeys((chosen, local)) if uri]):
        raise KitError(f"There are no runs in {folder}. Go to the project's folder, or name a saved report.")
    with environment_defaults(MLFLOW_DEFAULTS):
        from mlflow import MlflowClient, MlflowException

        from kit.tracking.folder import open_folder

        if local and os.access(folder, os.W_OK):
            open_folder(folder)  # It may have moved.
        try:
            yield [MlflowClient(uri) for uri in uris]
        except MlflowException as error:
            raise KitError(redact(f"Cannot read the recorded runs: {error}")) from None


def _runs(client: MlflowClient) -> Iterator[_Found]:
    ours = session.stores.chosen.experiment.name if (session := current_session()) else default_experiment()
    names = {experiment.experiment_id: experiment.name for experiment in _all(client.search_experiments)}
    ids = list(names)
    for start in range(0, len(ids), EXPERIMENTS_A_SEARCH):
        for run in _all(partial(client.search_runs, ids[start : start + EXPERIMENTS_A_SEARCH])):
            yield _Found(client, run.info, names[run.info.experiment_id] == ours)


def _all(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def _find(wanted: str, runs: list[_Found]) -> _Found:
    runs.sort(key=lambda run: run.info.start_time, reverse=True)
    named = sorted((run for run in runs if run.info.run_name == wanted), key=lambda run: not run.is_ours)
    matches = named[:1] or [run for run in runs if run.info.run_id.startswith(wanted.lower())]
    if len(matches) == 1 and wanted:
        return matches[0]
    listing = ", ".join(f"{run.info.run_id[:8]} ({run.info.run_name})" for run in (matches or runs)[:5]) or "none"
    if matches:
        raise KitError(f"{wanted!r} starts the ids of {len(matches)} runs: {listing}. Give more of the id.")
    raise KitError(f"No run has the name {wanted!r} or an id that starts so. The latest runs: {listing}.")
