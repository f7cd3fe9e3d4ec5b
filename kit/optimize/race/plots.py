"""The two pictures of a race. Each names every candidate, and no candidate can hide another."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kit.evaluation import wording
from kit.redaction import redact

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WINNER, UNCOMPILED, OTHER = "#0072b2", "#d55e00", "#999999"
WIDTH = 7.6  # Inches. The picture then fits beside the UI's list of artifacts.
LINE = 0.19
MOST_LINES = 4

type Entries = Sequence[Any]  # Of `history.Entry`, the uncompiled program first.


def draw_race(entries: Entries, figure: Figure) -> None:
    """A bar for each candidate, in order of entry."""
    names = [_name(entry, 52) for entry in entries]
    lines = max((name.count("\n") + 1 for name in names), default=1)
    figure.set_size_inches(WIDTH, 1.2 + len(entries) * (0.15 + LINE * lines))
    axes = figure.subplots()
    places = range(len(entries))
    bars = axes.barh(places, [entry.score for entry in entries], color=[_color(entry, entries) for entry in entries])
    axes.bar_label(bars, [f"{entry.score:.0%} of {wording.count(entry.rows, 'row')}" for entry in entries], padding=4)
    axes.set_yticks(places, names, parse_math=False, fontsize=9)
    _highlight(axes.get_yticklabels(), entries)
    axes.set(xlim=(0, 1.55), xticks=(0, 0.5, 1), xlabel="Mean score on the validation rows that it ran")
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("The candidates. The likeliest winners ran the most rows.")


def draw_costs(entries: Entries, figure: Figure) -> None:
    """Score against dollars a row, or tokens where the model has no price."""
    priced = all(entry.dollars for entry in entries)
    costs = [(entry.dollars if priced else entry.tokens) or 0 for entry in entries]
    names = [_name(entry, 90) for entry in entries]
    figure.set_size_inches(WIDTH, 3.6 + 1.15 * LINE * sum(name.count("\n") + 1 for name in names))
    axes = figure.subplots()
    for entry, cost, name in zip(entries, costs, names, strict=True):
        won = entry.dropped is None
        style: dict[str, Any] = (
            {"marker": "*", "s": 260, "zorder": 2} if won else {"s": 40, "zorder": 3, "edgecolors": "white"}
        )
        axes.scatter(cost, entry.estimate, color=_color(entry, entries), label=name, **style)
    dearest = max(costs, default=0) or 1
    for (cost, score), near in _clusters(entries, costs, dearest).items():
        numbers = textwrap.fill(", ".join(entry.name.partition(" ")[0] for entry in near), 24)
        axes.annotate(numbers, (cost, score), (0, 10), textcoords="offset points", ha="center", fontsize=9)
    unit = "Dollars" if priced else "Tokens" if any(costs) else "Tokens (the model reports none)"
    axes.set(title="Score against cost", xlabel=f"{unit} a row", ylabel="Estimated score")
    axes.set(xlim=(-0.08 * dearest, 1.1 * dearest), ylim=(-0.05, 1.2), yticks=(0, 0.25, 0.5, 0.75, 1))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(loc="outside lower left", frameon=False, fontsize=9, markerscale=0.8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    _highlight(legend.get_texts(), entries)


def _clusters(entries: Entries, costs: Sequence[float], dearest: float) -> dict[tuple[float, float], list[Any]]:
    """Points so near each other that they must share a label, which goes above the highest."""
    clusters: dict[tuple[float, float], list[Any]] = {}
    for entry, cost in sorted(zip(entries, costs, strict=True), key=lambda pair: -pair[0].estimate):
        near = (at for at in clusters if abs(at[0] - cost) < 0.08 * dearest and at[1] - entry.estimate < 0.12)
        clusters.setdefault(next(near, (cost, entry.estimate)), []).append(entry)
    return {at: sorted(near, key=entries.index) for at, near in clusters.items()}


def _name(entry: Any, width: int) -> str:
    name = redact(f"Winner: {entry.name}" if entry.dropped is None else entry.name)
    parts = name.split("; ") if len(name) > width else [name]  # A line for each call site.
    lines = [line for part in parts for line in textwrap.wrap(part, width)]
    return "\n".join(lines[:MOST_LINES]) + " …" * (len(lines) > MOST_LINES)


def _color(entry: Any, entries: Entries) -> str:
    return WINNER if entry.dropped is None else UNCOMPILED if entry is entries[0] else OTHER


def _highlight(labels: Sequence[Any], entries: Entries) -> None:
    for label, entry in zip(labels, entries, strict=True):
        if entry.dropped is None:
            label.set(color=WINNER, fontweight="bold")
