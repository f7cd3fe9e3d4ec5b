"""MLflow runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kit.errors import KitError


class Run:
    id: str | None = None

    def metrics(self, values: Mapping[str, float | None], step: int | None = None) -> None: ...
    def params(self, values: Mapping[str, Any]) -> None: ...
    def table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None: ...
    def text(self, name: str, text: str) -> None: ...
    def json(self, name: str, value: Any) -> None: ...
    def figure(self, name: str, draw: Callable[[Any], object]) -> None: ...
    def prompt(self, name: str, instructions: str) -> None: ...
    def fail(self) -> None: ...


@contextmanager
def run(name: str, params: Mapping[str, Any] | None = None, tags: Mapping[str, Any] | None = None) -> Iterator[Run]:
    yield Run()


def read_artifact(run: str, name: str) -> str:
    raise KitError("Tracking is off. Call kit.track() first.")
