"""How figures read in printed results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kit.models.usage import format_dollars


class Estimate(NamedTuple):
    score: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.score:.1%} (95% interval {low:.1%} to {high:.1%})"


def cost(amounts: Mapping[str, float | None], calls_format: str = ",.1f") -> str:
    calls, tokens, dollars = amounts["calls"], amounts["tokens"], amounts["dollars"]
    counted = "tokens unknown" if tokens is None else f"{tokens:,.0f} tokens"
    return f"{calls or 0:{calls_format}} calls, {counted}, {amount(dollars, 'dollars')}"


def amount(value: float | None, unit: str) -> str:
    if unit == "seconds":
        return "unknown" if value is None else f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"
    # One row often costs a small fraction of a cent.
    return f"${value:.6f}" if value and value < 0.01 else format_dollars(value)


def table(lines: Sequence[Sequence[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, line), widths, strict=True)).rstrip() for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_of(lines: Sequence[tuple[str, Any]], most: int, the_rest: str) -> str:
    more = f"\n... and {len(lines) - most:,} more, {the_rest}" if len(lines) > most else ""
    return columns(lines[:most]) + more


def columns(lines: Iterable[tuple[str, Any]]) -> str:
    pairs = [(label, str(text)) for label, text in lines]
    width = min(max(len(label) for label, _ in pairs), 28) + 2
    return "\n".join(f"{label:<{width - 2}}  " + text.replace("\n", "\n" + " " * width) for label, text in pairs)
