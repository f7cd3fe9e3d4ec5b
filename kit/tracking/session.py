"""Turning tracking on and off for the process."""

from collections.abc import Iterator
from contextlib import contextmanager


def track(directory: str = "mlruns", experiment: str | None = None) -> None: ...


def is_tracking() -> bool:
    return False


def flush() -> None: ...


@contextmanager
def untraced() -> Iterator[None]:
    yield
