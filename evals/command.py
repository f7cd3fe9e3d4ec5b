"""What `python -m evals.versus` and `python -m evals.lessons` share."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import dspy

import kit
from kit.errors import KitError, halts_as_errors
from kit.redaction import redact


def real_model(name: str) -> dspy.LM:
    """Every reply here is a sentence or two. Without demos, a small local model would write on up to its limit."""
    limit: dict[str, Any] = {"max_tokens": 48} if name.strip().lower().startswith("local") else {}
    return kit.lm(name, cache=True, **limit)


@contextmanager
def quietly() -> Iterator[None]:
    """DSPy's optimizers print every score and draw a bar for every candidate."""
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        yield


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table that also lines up in a terminal. One long cell does not widen its column."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(len(cell) for cell in column if len(cell) <= 60) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def exit_with(main: Callable[[], int]) -> None:
    try:
        with halts_as_errors():
            sys.exit(main())
    except KitError as error:
        sys.exit(redact(str(error)))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command carries on: a real model's replies are cached.")
