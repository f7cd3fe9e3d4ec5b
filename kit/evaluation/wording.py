"""How figures read in printed results."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    score: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.score:.1%} (95% interval {low:.1%} to {high:.1%})"


def cost(amounts: Mapping[str, float | None], calls_format: str = ",.1f") -> str:
    calls, tokens, dollars = amounts["calls"], amounts["tokens"], amounts["dollars"]
    return ", ".join(
        (
            "unknown calls" if calls is None else f"{calls:{calls_format}} calls",
            "unknown tokens" if tokens is None else f"{tokens:,.0f} tokens",
            "unknown price"
            if dollars is None
            else f"${dollars:,.2f}"
            if dollars >= 1
            else f"${round(dollars, 6):f}".rstrip("0").rstrip("."),
        )
    )


def columns(lines: Iterable[tuple[str, Any]]) -> str:
    pairs = [(label, str(text)) for label, text in lines]
    width = min(max(len(label) for label, _ in pairs), 28) + 2
    return "\n".join(f"{label:<{width - 2}}  " + text.replace("\n", "\n" + " " * width) for label, text in pairs)
