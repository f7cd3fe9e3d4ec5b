"""Results go to standard output; progress, errors and whatever the libraries print go to standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

from kit.redaction import redact, redact_value

INTERRUPTED = 130

_results: ContextVar[tuple[TextIO, bool]] = ContextVar("kit_results")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(redact(f"kit: {record.getMessage()}"), file=sys.stderr)


WARNINGS = _Warnings(logging.WARNING)


@contextmanager
def reserved_for_results(as_json: bool) -> Iterator[None]:
    token = _results.set((sys.stdout, as_json))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _results.reset(token)


def results() -> TextIO:
    """The real standard output."""
    return _results.get()[0]


def show(text: Any, data: Any) -> None:
    """Print `text`, or with `--json` the object `data`."""
    stream, as_json = _results.get()
    print(json.dumps(redact_value(data), default=str) if as_json else redact(str(text)), file=stream, flush=True)


def fail(message: str) -> None:
    print(redact(f"kit: {message}"), file=sys.stderr)
    if _results.get()[1]:
        show(None, {"error": message})
