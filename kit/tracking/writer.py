"""Storing finished traces in batches, off the threads that make them."""

import logging
import multiprocessing
import threading
from collections import defaultdict
from typing import Any, NamedTuple

from mlflow.entities import Trace

from kit.redaction import redact
from kit.tracking.helper import Helper
from kit.tracking.masking import Masker, finished_trace
from kit.tracking.stores import Store

DELAY_SECONDS = 0.3
# With so many waiting, the thread that finishes a trace stores the batch itself. That bounds memory.
MOST_TRACES = 256
# So many waiting are a load that repays the start of a second process.
BUSY_TRACES = 64

logger = logging.getLogger(__name__)


class Finished(NamedTuple):
    trace: Trace
    outputs: dict[str, Any]
    store: Store
    follows_run: bool


class Writer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must not store its parent's traces, nor wait for its parent's locks."""
        self._pending: list[Finished] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()
        self._helper = Helper()
        self.writing = threading.RLock()

    def submit(self, finished: Finished) -> None:
        with self._lock:
            self._pending.append(finished)
            if len(self._pending) >= BUSY_TRACES and finished.store.uri.startswith("sqlite:"):
                self._helper.start()
            later = len(self._pending) < MOST_TRACES and self._schedule()
        if not later:
            self._flush_when_due()

    def flush(self) -> None:
        """Return once every trace submitted so far is stored."""
        with self.writing:
            with self._lock:
                batch, timer, self._timer = self._pending[:], self._timer, None
            if timer:
                timer.cancel()
            for store, traces in _by_store(batch).items():
                store.send("traces", {"traces": traces}, self._helper.write)
            with self._lock:  # Only now, so that Ctrl-C loses none. Storing a trace twice is harmless.
                del self._pending[: len(batch)]

    def close(self) -> None:
        with self.writing:
            self.flush()
            self._helper.stop()

    def _flush_when_due(self) -> None:
        self._helper.wait_for_start()
        self.flush()

    def _schedule(self) -> bool:
        # A pool kills its workers, which are daemons, as soon as it has their results.
        if multiprocessing.current_process().daemon or not threading.main_thread().is_alive():
            return False
        if not self._timer:
            # Not a daemon, so Python waits for it at exit, also in a child process, which skips `atexit`.
            self._timer = threading.Timer(DELAY_SECONDS, self._flush_when_due)
            self._timer.name, self._timer.daemon = "kit-trace-writer", False
            self._timer.start()
        return True


def _by_store(batch: list[Finished]) -> dict[Store, list[dict[str, Any]]]:
    groups, masker = defaultdict(list), Masker()
    for trace, outputs, store, follows_run in batch:
        own = None if follows_run or not trace.info.trace_location else trace.info.experiment_id
        try:
            groups[store].append(finished_trace(trace, outputs, masker) | {"experiment": own or store.experiment_id})
        except Exception as error:
            logger.error("Trace %s cannot be stored: %s", trace.info.trace_id, redact(repr(error)))
    return groups
