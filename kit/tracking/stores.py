"""Where runs and traces go: the chosen store, or the local folder while a tracking server is down."""

import logging
import os
import sqlite3
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, TraceLocation
from sqlalchemy.engine import make_url

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking import private, sqlite
from kit.tracking.documents import Document
from kit.tracking.location import DATABASE, default_experiment, sqlite_uri

RETRY_SERVER_AFTER_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Store:
    uri: str
    experiment: Experiment

    @property
    def client(self) -> MlflowClient:
        return MlflowClient(self.uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or self.uri)


class Stores:
    def __init__(self, directory: Path, uri: str | None, experiment: str | None) -> None:
        self.directory = directory
        self._name = experiment or default_experiment()
        self._id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._local: Store | None = None
        self._lock = threading.Lock()
        self._down_until = 0.0
        self.chosen = self._open(uri) if uri else self.local()

    def local(self) -> Store:
        with self._lock:
            self._local = self._local or _open_folder(self.directory, self._name)
            return self._local

    def available(self) -> Store:
        return self.local() if time.monotonic() < self._down_until else self.chosen

    def is_fallback(self, store: Store) -> bool:
        return store is self._local and store is not self.chosen

    def experiment_id(self, store: Store) -> str:
        """Where a new run goes: MLflow's active experiment, which users may have changed since `track`."""
        active = store is self.chosen and mlflow.get_tracking_uri() == store.uri
        return private.active_experiment_id() if active else store.experiment.experiment_id

    def fall_back(self, uri: str, error: Exception) -> Store:
        """The local store, in place of the one at `uri` that has just raised `error`."""
        if uri == sqlite_uri(self.directory):
            raise error
        if time.monotonic() >= self._down_until:
            message = "The MLflow store at %s failed, so runs and traces are kept in %s for now: %s"
            logger.warning(message, redact(uri), self.directory, redact(str(error))[:300])
        self._down_until = time.monotonic() + RETRY_SERVER_AFTER_SECONDS
        return self.local()

    def write_traces(self, documents: list[Document]) -> None:
        groups = defaultdict(list)
        for document in documents:
            groups[document.source.trace.uri, document.info.experiment_id].append(document)
        for (uri, experiment_id), group in groups.items():
            store = self.available()
            try:
                if store is self.chosen:
                    _write(self._store_of(uri, experiment_id), group)
                    continue
            except Exception as error:
                store = self.fall_back(uri, error)
            _write(store, group)

    def _store_of(self, uri: str, experiment_id: str | None) -> Store:
        """Users may have moved on with `mlflow.set_experiment` or `mlflow.set_tracking_uri`."""
        if (uri, experiment_id) == (self.chosen.uri, self.chosen.experiment.experiment_id):
            return self.chosen
        return Store(uri, MlflowClient(uri).get_experiment(experiment_id or "0"))

    def _open(self, uri: str) -> Store:
        try:
            client = MlflowClient(uri)
            return Store(uri, client.get_experiment(self._id) if self._id else _experiment(client, self._name))
        except KitError:
            raise
        except Exception as error:
            if uri.startswith(("http://", "https://")):
                return self.fall_back(uri, error)
            raise KitError(
                redact(f"MLFLOW_TRACKING_URI is {uri}, which cannot be opened: {error} Correct or unset it.")
            ) from None


def _open_folder(directory: Path, experiment: str) -> Store:
    database, uri = directory / DATABASE, sqlite_uri(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        sqlite.create(database)
        sqlite.check_writable(database)
        private.open_store(uri, directory.as_uri())
        return Store(uri, _experiment(MlflowClient(uri), experiment))
    except (OSError, sqlite3.Error, MlflowException) as error:
        raise KitError(
            f"Cannot keep runs in {directory}: {getattr(error, 'strerror', None) or error}. "
            "Work in a folder that you can write to, give kit.track() one, or set MLFLOW_TRACKING_URI."
        ) from error


def _experiment(client: MlflowClient, name: str) -> Experiment:
    if not (experiment := client.get_experiment_by_name(name)):
        try:
            return client.get_experiment(client.create_experiment(name))
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # Else another process has just made it.
                raise
    if experiment.lifecycle_stage != "active":
        raise KitError(f"The MLflow experiment {name!r} was deleted. Restore it, or give kit.track() another name.")
    return experiment


def _write(store: Store, documents: list[Document]) -> None:
    experiment = store.experiment
    for document in documents:
        document.info.trace_location = TraceLocation.from_experiment_id(experiment.experiment_id)
        # Asked only now, because a run that moves to the local store gets a new id there.
        if (run := document.source.trace.run) and (run_id := run.id_in(store)):
            document.info.trace_metadata["mlflow.sourceRun"] = run_id
    in_bulk = store.uri.startswith("sqlite:///") and private.allows_bulk_writes()
    if in_bulk and (whole := [each for each in documents if not each.source.trace.continues_another_process]):
        database = Path(make_url(store.uri).database or "").absolute()
        sqlite.write(database, experiment.experiment_id, experiment.artifact_location, whole)
    for document in documents:
        source = document.source
        if source.trace.continues_another_process:
            private.send(store.uri, None, experiment.experiment_id, document.contents)
        elif not in_bulk:
            private.send(store.uri, document.info, experiment.experiment_id, document.contents)
        private.send_extras(store.uri, document.info.trace_id, source.spans, source.prompts)
