"""Reading back what a run recorded. With tracking off, from where `kit.track()` would record, and changing nothing."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.environment import MLFLOW_DEFAULTS, environment_defaults
from kit.tracking.location import DATABASE, DATABASE_SCHEMES, DEFAULT_FOLDER, default_experiment, sqlite_uri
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
        client, info, _ = _by_id(run, clients) or _find(run, [found for client in clients for found in _runs(client)])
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
def chosen_client(failure: str, create: bool = False) -> Iterator[MlflowClient]:
    """Of the store that the user chose, with no other in its place when it is down. `failure` starts an error."""
    folder, uri = _place()
    if not (uri or create or (folder / DATABASE).exists()):
        raise KitError(
            f"{failure}: there is no store in {folder}. Go to the project's folder, or set MLFLOW_TRACKING_URI."
        )
    with environment_defaults(MLFLOW_DEFAULTS):
        from mlflow import MlflowClient, MlflowException

        from kit.tracking.folder import open_folder

        if not uri and (create or os.access(folder, os.W_OK)):
            open_folder(folder)  # It may have moved.
        try:
            yield MlflowClient(uri or sqlite_uri(folder))
        except (MlflowException, OSError) as error:
            raise KitError(redact(f"{failure}: {error}")) from None


def whereabouts() -> str:
    """Where this process's runs and traces go, and how to see them."""
    folder, uri = _place()
    if uri and not uri.startswith(DATABASE_SCHEMES):
        return redact(f"The MLflow store is {uri}")
    elsewhere = "" if uri or folder == Path(DEFAULT_FOLDER).resolve() else f" {shlex.quote(str(folder))}"
    return redact(f"The MLflow store is {uri or folder}. See it with: kit ui{elsewhere}")


def _place() -> tuple[Path, str | None]:
    """The local folder, and the URI that the user has given in its place, if any."""
    if session := current_session():
        stores = session.stores
        return stores.directory, stores.given_uri if stores.current() is stores.chosen else stores.current().uri
    mlflow = sys.modules.get("mlflow")
    given = mlflow.get_tracking_uri() if mlflow and mlflow.is_tracking_uri_set() else None
    return Path(DEFAULT_FOLDER).resolve(), given or os.environ.get("MLFLOW_TRACKING_URI") or None


@contextmanager
def _clients() -> Iterator[list[MlflowClient]]:
    """One for each store that may hold this project's runs and can be asked now."""
    folder, chosen = _place()
    if session := current_session():
        (store := session.stores.current()).resend()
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


def _by_id(run: str, clients: list[MlflowClient]) -> _Found | None:
    """A whole id needs no search."""
    from mlflow import MlflowException

    for client in clients if re.fullmatch("[0-9a-f]{32}", run) else ():
        with suppress(MlflowException):
            return _Found(client, client.get_run(run).info, True)
    return None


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
