"""What can go wrong with a stored thread."""

from kit.errors import KitError


class ThreadConflict(KitError):
    """Another run has the thread, or changed it after this one read it."""


class StorageError(KitError):
    """The database cannot be read or written."""


class Unstorable(KitError):
    """A value has no stored form."""

    def __init__(self, problem: str, key: str | None = None, node: str | None = None) -> None:
        self.problem, self.key, self.node = problem, key, node
        place = (f" key {key!r}" if key else " a value") + (f", written by node {node!r}" if node else "")
        super().__init__(
            f"Cannot store{place}: {problem}. Keep plain data, Pydantic models, dataclasses or DSPy values in the "
            "state, and pass live objects through `context=`."
        )


class ProgramChanged(UserWarning):
    """A thread goes on under other prompts than it last ran with."""
