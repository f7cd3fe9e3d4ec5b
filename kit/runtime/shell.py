"""A shell in a workspace, as a tool."""

import threading
from collections.abc import Callable, Mapping
from os import PathLike, environ
from pathlib import Path

from cachetools import LRUCache
from langchain.agents.middleware import HostExecutionPolicy

from kit.errors import KitError
from kit.private.langgraph.tasks import current_task
from kit.runtime.records import records_of
from kit.runtime.shell_session import Session, Spawner
from kit.runtime.tools import Tool, ToolError, tool

MAX_SESSIONS = 64
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")
_STATE_LOST = "[The shell was restarted: its working directory, variables and background jobs were lost.]\n"


def shell(
    workspace: str | PathLike[str],
    *,
    persistent: bool = False,
    approve: bool = True,
    stand_in: Callable[[str], str] | None = None,
    timeout: float = 60,
    env: Mapping[str, str] | None = None,
    policy: Spawner | None = None,
) -> Tool:
    """A tool that runs bash commands, starting in `workspace`, with no environment but the path, locale and `env`.

    A persistent shell keeps its directory and variables, one for each thread. This is not a sandbox: for one, pass
    a LangChain execution policy such as `DockerExecutionPolicy` as `policy`.
    """
    folder = Path(workspace).resolve()
    if not folder.is_dir():
        raise KitError(f"The workspace {workspace} is not a folder. Create it first.")
    variables = {name: environ[name] for name in _INHERITED if name in environ} | {"HOME": str(folder), **(env or {})}
    shells = _Shells(lambda: Session(policy or HostExecutionPolicy(), folder, variables), timeout, str(folder))
    memory = "persist between commands" if persistent else "do not persist: each command starts in the workspace"
    return tool(
        shells.run_in_kept if persistent else shells.run_in_new,
        name="shell",
        description=f"Run a bash command and return its output. The directory and variables {memory}.",
        approve=approve,
        stand_in=stand_in,
        timeout=None,  # the session's own timeout can kill the command
    )


class _Shells:
    def __init__(self, start: Callable[[], Session], timeout: float, workspace: str) -> None:
        self._start, self._timeout, self._record = start, timeout, f"shell:{workspace}"
        self._kept: LRUCache[str, _Kept] = LRUCache(MAX_SESSIONS)  # a session ends when it is dropped
        self._lock = threading.Lock()

    def run_in_new(self, command: str) -> str:
        session = self._start()
        try:
            return self._run(session, command)
        finally:
            session.close()

    def run_in_kept(self, command: str) -> str:
        task = current_task()
        with self._lock:
            kept = self._kept.setdefault(task.thread_id if task else "", _Kept())
        with kept.lock:
            ended = kept.session is not None and not kept.session.alive
            if kept.session is None or ended:
                kept.session = self._start()
            prefix = _STATE_LOST if self._replaces_another(kept.session.name) or ended else ""
            try:
                return prefix + self._run(kept.session, command)
            except ToolError as error:
                raise ToolError(f"{prefix}{error}") from error

    def _replaces_another(self, name: str) -> bool:
        """Whether the thread last used a different shell, in this process or in an earlier one."""
        task = current_task()
        records = records_of(task.saver) if task else None
        if not (task and records):
            return False
        last = records.claim(task.thread_id, self._record, name)
        return last not in (None, name) and records.swap(task.thread_id, self._record, last, name)

    def _run(self, session: Session, command: str) -> str:
        output, status = session.run(command, self._timeout)
        if status is None:
            raise ToolError(
                f"The command was killed after {self._timeout} seconds, and the shell's state was lost. "
                f"The end of its output:\n{output[-1000:]}"
            )
        return f"{output.rstrip()}\n[exit status {status}]".lstrip() if status or not output else output


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.session: Session | None = None
