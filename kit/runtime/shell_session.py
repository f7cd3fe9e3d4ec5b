"""One bash process that runs commands in turn.

LangChain's execution policies start the process. Its `ShellSession` is not used, since it waits out the whole timeout
after `exit` or after output with no final newline, and drops the output of a command that timed out.
"""

import os
import selectors
import shlex
import signal
import subprocess
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from kit.runtime.tools import ToolError

MAX_BYTES = 2_000_000
"""Of a longer output, the start and the end are kept."""


class Spawner(Protocol):
    def spawn(self, *, workspace: Path, env: Mapping[str, str], command: Sequence[str]) -> subprocess.Popen[str]: ...


class Session:
    def __init__(self, policy: Spawner, workspace: Path, env: Mapping[str, str]) -> None:
        self.name = uuid.uuid4().hex
        self._process: Any = policy.spawn(workspace=workspace, env=env, command=["bash", "--noprofile", "--norc"])
        self.close = weakref.finalize(self, _kill, self._process)
        # The end marker has a descriptor of its own, so that a command may redirect the shell's output.
        self._send("exec 2>&1 97>&1")

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def run(self, command: str, timeout: float) -> tuple[str, int | None]:
        """The output and the exit status, which is None if the command ran out of time and the session was killed."""
        if "\0" in command:
            raise ToolError("A command cannot hold a NUL character.")
        marker = uuid.uuid4().hex
        try:
            # Quoted for `eval`, so that an unclosed quote is a syntax error and not a shell that waits for more.
            self._send(f"eval {shlex.quote(command)} </dev/null 97>&-; {{ printf '%s %03d.' {marker} $? >&97; }} 2>&-")
            output, status = self._read(marker.encode(), time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise
        if status is None or not self.alive:
            self.close()
        return output.decode(errors="replace"), status

    def _send(self, line: str) -> None:
        self._process.stdin.write(line + "\n")
        self._process.stdin.flush()

    def _read(self, marker: bytes, deadline: float) -> tuple[bytes, int | None]:
        output = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while time.monotonic() < deadline:
                exited = self._process.poll()
                chunk = os.read(self._process.stdout.fileno(), 1 << 16) if selector.select(0.02) else b""
                output += chunk
                end = output.find(marker, max(0, len(output) - len(chunk) - len(marker) - 5))
                if end >= 0 and len(output) >= end + len(marker) + 5:
                    return _clipped(output[:end]), int(output[end + len(marker) : end + len(marker) + 4])
                if not chunk and exited is not None:
                    return _clipped(output), exited
                if len(output) > 2 * MAX_BYTES:
                    output = bytearray(_clipped(output))
        return _clipped(output), None


def _clipped(output: bytearray) -> bytes:
    if len(output) <= MAX_BYTES:
        return bytes(output)
    return bytes(output[: MAX_BYTES // 2] + b"\n[output dropped here]\n" + output[-MAX_BYTES // 2 :])


def _kill(process: Any) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout, process.stderr):
        with suppress(BrokenPipeError):
            pipe.close()
