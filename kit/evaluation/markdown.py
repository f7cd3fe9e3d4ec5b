"""Markdown in which the text of rows, errors and names stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kit.redaction import redact


def code(value: Any, width: int = 200) -> str:
    """One line in a code span, where no link, mention or HTML is read. Masked first, since a cut could split a key."""
    text = " ".join(redact(str(value)).split())
    text = text if len(text) <= width else f"{text[: width - 1]}…"
    fence = "`" * (_longest_run(text) + 1)
    pad = " " if "`" in text else ""
    return text and f"{fence}{pad}{text}{pad}{fence}"


def block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def page(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any]) -> str:
        # Backslashes are doubled before a bar, or the last of them would cancel its escape.
        return "| " + " | ".join(re.sub(r"(\\*)\|", r"\1\1\\|", str(cell)) for cell in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
