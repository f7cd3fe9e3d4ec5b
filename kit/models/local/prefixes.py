"""Reading each prompt's instructions and demos once, however predictors and candidates alternate.

llama.cpp reuses only what a prompt shares with the one before it. Its own store of earlier prompts gives an entry up
to any prompt that shares part of it, which rival candidates do all the time, so snapshots are kept here instead.
"""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from dspy import lm15
from filelock import FileLock, Timeout

from kit.models.local.server import Server

_MOST_BYTES = 2 * 1024**3
_WORTH_A_SNAPSHOT = 32  # characters; fewer are read again in about the time that a snapshot takes to load


def snapshot_folder(parent: Path) -> Path:
    """A private folder for the life of this process. Those of killed processes are removed."""
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(parent / "sweep.lock"):
        for other in parent.glob("process-*"):
            with suppress(Timeout, OSError), FileLock(other / "alive.lock", timeout=0):
                shutil.rmtree(other, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix="process-", dir=parent))
        alive = FileLock(folder / "alive.lock", thread_local=False)
        alive.acquire()
    atexit.register(_remove, folder, alive, os.getpid())
    return folder


def _remove(folder: Path, alive: FileLock, owner: int) -> None:
    if os.getpid() == owner:
        alive.release()
        shutil.rmtree(folder, ignore_errors=True)


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class Prefixes:
    def __init__(self, server: Server, folder: Path) -> None:
        self._server, self._folder = server, folder
        self._saved: dict[str, tuple[str, int]] = {}  # file name and size by prefix, least recently used first
        self._files = 0
        self._in_memory = ""

    def load_closest(self, prompt: str) -> None:
        """Put the model in the state that leaves the least of `prompt` to read."""
        kept = _shared(self._in_memory, prompt)
        if len(self._in_memory) - kept >= _WORTH_A_SNAPSHOT:
            self._save(self._in_memory)
        closest = max(self._saved, key=lambda prefix: _shared(prefix, prompt), default="")
        if _shared(closest, prompt) - kept >= _WORTH_A_SNAPSHOT:
            self._saved[closest] = self._saved.pop(closest)
            self._slot("restore", self._saved[closest][0])
        self._in_memory = ""  # until the prompt has been read to its end

    def note_read(self, prefix: str) -> None:
        self._in_memory = prefix

    def _save(self, prefix: str) -> None:
        if any(saved.startswith(prefix) for saved in self._saved):
            return
        self._files += 1
        name = f"{self._files}.bin"
        if size := self._slot("save", name).get("n_written"):
            for shorter in [saved for saved in self._saved if prefix.startswith(saved)]:
                self._drop(shorter)
            self._saved[prefix] = name, size
        else:
            (self._folder / name).unlink(missing_ok=True)
        while sum(size for _, size in self._saved.values()) > _MOST_BYTES:
            self._drop(next(iter(self._saved)))

    def _drop(self, prefix: str) -> None:
        (self._folder / self._saved.pop(prefix)[0]).unlink(missing_ok=True)

    def _slot(self, action: str, name: str) -> dict[str, int]:
        with suppress(lm15.InvalidRequestError):  # a full disk costs time, not the reply
            return self._server.post(f"/slots/0?action={action}", {"filename": name})
        return {}
