"""Where runs and traces go. What a store cannot take now waits in the local folder, and is sent when it can."""

import json
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.folder import open_folder
from kit.tracking.location import default_experiment, folder_of, unsent_folder
from kit.tracking.writes import write

RETRY_AFTER_SECONDS = 60

logger = logging.getLogger(__name__)


class Store:
    """An experiment at a URI."""

    def __init__(self, uri: str, experiment: Experiment, directory: Path) -> None:
        self.uri, self.experiment, self.experiment_id = uri, experiment, experiment.experiment_id
        self._unsent = unsent_folder(directory, uri)
        self._retry_at = 0.0
        self._answered = True

    @property
    def client(self) -> MlflowClient:
        return MlflowClient(self.uri)

    def is_down(self) -> bool:
        return not self._answered and time.monotonic() < self._retry_at

    def send(self, kind: str, arguments: dict[str, Any], write: Callable[..., None] = write) -> None:
        """Never raises: results that cost money must outlive a fault in recording them."""
        if time.monotonic() >= self._retry_at:
            self.resend()
        if not self.is_down():
            try:
                write(self.uri, kind, arguments)
                return
            except Exception as error:
                if not self.may_pass(error):
                    if len(traces := arguments.get("traces", ())) < 2:
                        logger.warning("MLflow refused a part of the record (%s): %s", kind, redact(str(error)))
                        return
                    for trace in traces:
                        self.send(kind, {"traces": [trace]}, write)
                    return
        try:
            self._keep(kind, arguments)
        except OSError as error:
            logger.error("A part of the record (%s) could not be kept: %s", kind, error)

    def may_pass(self, error: Exception) -> bool:
        """Note a failure. It may pass unless the store has found fault with the write itself."""
        if isinstance(error, TypeError | ValueError):
            return False
        is_news, status = time.monotonic() >= self._retry_at, getattr(error, "get_http_status_code", int)()
        if self._answers() and status in (400, 403, 404, 409, 413, 501):
            return False
        if is_news:
            message = "The MLflow store at %s failed. What it has missed waits in %s, and is sent when it is back: %s"
            logger.warning(message, redact(self.uri), self._unsent, redact(str(error))[:300])
        self._retry_at = time.monotonic() + RETRY_AFTER_SECONDS
        return True

    def resend(self) -> None:
        if self.is_down() or not self._unsent.is_dir():
            return
        with suppress(OSError), FileLock(self._unsent / "lock", timeout=0):  # Else another process is sending them.
            for path in sorted(self._unsent.glob("*.json")):
                kind, arguments = json.loads(path.read_text(encoding="utf-8"))
                if kind == "artifact":
                    arguments["file"] = str(self._unsent / arguments["run_id"] / arguments["name"])
                try:
                    write(self.uri, kind, arguments)
                except Exception as error:
                    if not self.may_pass(error):
                        logger.warning(
                            "MLflow refused %s: %s", path.rename(path.with_suffix(".refused")), redact(str(error))
                        )
                    if self.is_down():
                        return
                else:
                    path.unlink()
            if not any(path.suffix in (".json", ".refused", ".new") for path in self._unsent.iterdir()):
                for run in filter(Path.is_dir, self._unsent.iterdir()):
                    shutil.rmtree(run)

    def _answers(self) -> bool:
        try:
            self.client.get_experiment(self.experiment_id)
            self._answered = True
        except Exception:
            self._answered, self._retry_at = False, time.monotonic() + RETRY_AFTER_SECONDS
        return self._answered

    def _keep(self, kind: str, arguments: dict[str, Any]) -> None:
        self._unsent.mkdir(parents=True, exist_ok=True)
        draft = self._unsent / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.new"
        draft.write_text(json.dumps([kind, arguments]), encoding="utf-8")
        if kind == "artifact":
            copy = self._unsent / arguments["run_id"] / arguments["name"]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(arguments["file"], copy)
        draft.rename(draft.with_suffix(".json"))


class Stores:
    def __init__(self, directory: Path, uri: str | None, experiment: str | None) -> None:
        self.directory, self.given_uri = directory, uri
        self._name = experiment or default_experiment()
        self._given_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._local: Store | None = None
        self._later: dict[tuple[str, str | None], Store] = {}
        self._lock = threading.Lock()
        self.chosen = self._open(uri, None if experiment else self._given_id) if uri else self.local()
        self.chosen.resend()

    def local(self) -> Store:
        with self._lock:
            if not self._local:
                uri = open_folder(self.directory)
                self._local = Store(uri, open_experiment(MlflowClient(uri), self._name), self.directory)
            return self._local

    def current(self) -> Store:
        """Users may have moved on since, with `mlflow.set_tracking_uri` or `mlflow.set_experiment`."""
        place = uri, experiment_id = mlflow.get_tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if uri == self.chosen.uri and experiment_id in (self._given_id, self.chosen.experiment_id):
            return self.chosen
        if place not in self._later:
            experiment = Experiment(experiment_id or self.chosen.experiment_id, self._name, "", "active")
            self._later[place] = Store(uri, experiment, self.directory)
        return self._later[place]

    def _open(self, uri: str, experiment_id: str | None) -> Store:
        try:
            client = MlflowClient(uri)
            experiment = client.get_experiment(experiment_id) if experiment_id else open_experiment(client, self._name)
            return Store(uri, experiment, self.directory)
        except KitError:
            raise
        except Exception as error:
            if not uri.startswith(("http://", "https://")):
                raise KitError(
                    redact(f"MLFLOW_TRACKING_URI is {uri}, which cannot be opened: {error} Correct or unset it.")
                ) from None
            message = "The MLflow server at %s does not answer, so runs and traces are kept in %s: %s"
            logger.warning(message, redact(uri), self.directory, redact(str(error))[:300])
            return self.local()


def open_experiment(client: MlflowClient, name: str) -> Experiment:
    if client.tracking_uri.startswith("databricks") and not name.startswith("/"):  # There, a name is a path.
        name = f"/Shared/{name}"
    folder = folder_of(client.tracking_uri)
    artifacts = (folder / uuid.uuid4().hex[:8]).as_uri() if folder else None
    if not (experiment := client.get_experiment_by_name(name)):
        try:
            return client.get_experiment(client.create_experiment(name, artifacts))
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # Else another process has just made it.
                raise
    if experiment.lifecycle_stage != "active":
        raise KitError(f"The MLflow experiment {name!r} was deleted. Restore it, or give kit.track() another name.")
    return experiment
