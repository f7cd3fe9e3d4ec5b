"""One trace for each evaluated row, with its scores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class RowTrace:
    id: str | None = None

    def finish(
        self, outputs: Any, scores: Mapping[str, float], feedback: str | None = None, error: Any = None
    ) -> None: ...


@contextmanager
def row_trace(name: str, inputs: Any, tags: Mapping[str, Any] | None = None) -> Iterator[RowTrace]:
    yield RowTrace()
