"""Progress for a person, on standard error."""

import sys
from typing import Any

from tqdm import tqdm

from kit.redaction import redact


def bar(label: str, total: int) -> tqdm[Any]:
    """A bar that is drawn only on a terminal, and cleared when it closes."""
    return tqdm(desc=label, total=total, unit="row", leave=False, disable=None, dynamic_ncols=True)


def say(message: str) -> None:
    tqdm.write(redact(message), file=sys.stderr)
