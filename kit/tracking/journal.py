"""What has been logged to a run, kept so that it can be logged again locally if the server goes down."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import mlflow

from kit.redaction import redact
from kit.tracking.stores import Store, Stores

Entry = Callable[[mlflow.MlflowClient, str], object]

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, stores: Stores, name: str, tags: dict[str, str], parent: "Journal | None", folder: Path) -> None:
        self._stores, self._name, self._tags, self._parent, self._folder = stores, name, tags, parent, folder
        self._entries: list[Entry] = []
        self._lock = threading.RLock()
        self._store: Store = parent._store if parent else stores.available()
        self.run_id: str | None = None
        self.record(lambda client, run_id: None)

    def record(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            try:
                entry(self._store.client, self.run_id or self._create())
            except Exception as error:
                with self._reporting():
                    self._move(self._stores.fall_back(self._store.uri, error))

    @contextmanager
    def artifact(self, name: str) -> Iterator[Path]:
        """A path to write the artifact to. It is logged when the block ends."""
        parts = [part for part in PurePosixPath(redact(name)).parts if part not in ("/", "..")]
        path = self._folder.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._reporting():
            yield path
            self.record(lambda client, run_id: client.log_artifact(run_id, str(path), "/".join(parts[:-1]) or None))

    def follow(self, store: Store) -> None:
        if self._stores.is_fallback(store) and self._folder.exists():
            with self._reporting():
                self._move(store)

    def _create(self) -> str:
        tags = dict(self._tags)
        if self._parent and self._parent.run_id:
            tags["mlflow.parentRunId"] = self._parent.run_id
        elif (active := mlflow.active_run()) and self._store is self._stores.chosen:
            tags["mlflow.parentRunId"] = active.info.run_id
        created = self._store.client.create_run(self._stores.experiment_id(self._store), tags=tags, run_name=self._name)
        self.run_id = created.info.run_id
        return created.info.run_id

    def _move(self, store: Store) -> None:
        with self._lock:
            if self._store is store:
                return
            if self._parent:
                self._parent._move(store)
            self._store, self.run_id = store, None
            run_id = self._create()
            for entry in self._entries:
                with self._reporting():
                    entry(store.client, run_id)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Results that cost money must outlive a fault in recording them."""
        try:
            yield
        except Exception as error:
            logger.warning("Part of the run %r was not recorded: %s", self._name, redact(str(error)))
