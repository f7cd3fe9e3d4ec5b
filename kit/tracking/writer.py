"""Writing finished traces in batches, off the threads that produce them."""

import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Callable

from kit.redaction import redact
from kit.tracking import private
from kit.tracking.documents import Document, Masker, Snapshot, document

DELAY_SECONDS = 0.3
# With this much waiting, the thread that finishes a trace writes the batch itself. That bounds memory.
MOST_TRACES = 128
MOST_CHARACTERS = 16_000_000
# While the disk is full or the store is locked, so many batches wait in memory for it.
MOST_BATCHES_HELD = 64
_PASSING = (sqlite3.OperationalError, OSError)

logger = logging.getLogger(__name__)


class Writer:
    def __init__(self, store: Callable[[list[Document]], None]) -> None:
        self._store = store
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must not write its parent's traces, nor wait for its parent's locks."""
        self._pending: list[Snapshot] = []
        self._held: deque[list[Snapshot]] = deque()
        self._characters = 0
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()
        self._writing = threading.RLock()

    def submit(self, snapshot: Snapshot) -> None:
        size = snapshot.size()
        with self._lock:
            self._pending.append(snapshot)
            self._characters += size
            full = len(self._pending) >= MOST_TRACES or self._characters >= MOST_CHARACTERS
            scheduled = self._schedule()
        if full or not scheduled or private.is_awaited(snapshot.trace):
            self.flush()

    def flush(self) -> None:
        """Return once every trace submitted so far is stored."""
        with self._writing:
            with self._lock:
                batch, self._pending, self._characters = self._pending, [], 0
                timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
            self._held += [batch] if batch else []
            while self._held:
                batch = self._held.popleft()
                try:
                    self._write(batch)
                except BaseException as error:  # Also Ctrl-C. Writing a trace twice is harmless.
                    self._held.appendleft(batch)
                    if not isinstance(error, _PASSING):
                        raise
                    self._hold(error)
                    return

    def _hold(self, error: Exception) -> None:
        if len(self._held) > MOST_BATCHES_HELD:
            logger.error("%d traces could not be stored: %s", len(self._held.pop()), redact(str(error)))
        else:
            waiting = sum(map(len, self._held))
            logger.warning("%d traces wait in memory until the store can be written: %s", waiting, redact(str(error)))

    def _schedule(self) -> bool:
        if self._timer:
            return True
        if not threading.main_thread().is_alive():
            return False
        # Not a daemon, so Python waits for it at exit, also in a multiprocessing child, which skips `atexit`.
        self._timer = threading.Timer(DELAY_SECONDS, self.flush)
        self._timer.name, self._timer.daemon = "kit-trace-writer", False
        self._timer.start()
        return True

    def _write(self, batch: list[Snapshot]) -> None:
        masker = Masker()
        try:
            self._store([document(snapshot, masker) for snapshot in batch])
        except (TypeError, ValueError, OverflowError) as error:
            if len(batch) == 1:
                logger.error("Trace %s cannot be stored: %s", batch[0].trace.info.trace_id, redact(repr(error)))
                return
            for snapshot in batch:
                self._write([snapshot])
        except _PASSING:
            raise
        except Exception as error:
            logger.error("%d traces could not be stored: %s", len(batch), redact(str(error)))
