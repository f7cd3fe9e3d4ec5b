"""A second process that stores traces under load. Most of that work is SQLAlchemy's, and would hold up the rows."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from kit.tracking.writes import write

START_SECONDS = 5


class Helper:
    """Until it is ready, and whenever it fails, this process does the writing."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = threading.Event()
        self._starting: threading.Thread | None = None

    def start(self) -> None:
        if self._process or (os.cpu_count() or 1) < 2:
            return
        with suppress(OSError):
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the program, which then has its last traces to store.
            )
            ready = self._ready = threading.Event()
            starting = threading.Thread(target=lambda: ready.set() if _succeeded(process) else None, daemon=True)
            starting.start()
            self._starting = starting

    def wait_for_start(self) -> None:
        if self._starting:
            self._starting.join(START_SECONDS)

    def write(self, uri: str, kind: str, arguments: dict[str, Any]) -> None:
        # A server does that work itself, and its credentials may be known only to this process.
        if uri.startswith("sqlite:") and self._ready.is_set() and self._process and self._process.stdin:
            self._ready.clear()  # If this is interrupted, the next answer would be to the wrong batch.
            with suppress(OSError):
                pickle.dump((uri, kind, arguments), self._process.stdin)
                self._process.stdin.flush()
                if _succeeded(self._process):
                    self._ready.set()
                    return
        write(uri, kind, arguments)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def _succeeded(process: subprocess.Popen[bytes]) -> bool:
    with suppress(OSError, ValueError):
        return bool(process.stdout and os.read(process.stdout.fileno(), 1))
    return False


def _serve() -> None:
    """Answer with a byte when ready, and after each write. Any error ends the process."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401 - slow, so before the first answer.

    answers, sys.stdout = sys.stdout.fileno(), sys.stderr
    while os.write(answers, b"."):
        write(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
