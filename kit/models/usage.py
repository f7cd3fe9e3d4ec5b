"""What model calls cost. A figure that the model did not report is None, never zero."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.errors import KitError

FORMAT_VERSION = 1
USER_NODE = "(simulated user)"  # Stands for a node, for the calls that play the user of a conversation.


@dataclass(frozen=True)
class Call:
    """One answered request. A replayed call keeps the tokens, price and model's time of the original."""

    model: str
    node: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    dollars: float | None = None
    replayed: bool = False
    seconds: float = 0.0
    messages: Sequence[dict[str, Any]] = field(default=(), repr=False)
    reply: str = field(default="", repr=False)
    tool_calls: Sequence[dict[str, Any]] = field(default=(), repr=False)
    input_dollars: float | None = None  # the part of `dollars` that paid for the prompt
    id: str | None = None  # what the library's callbacks know the call by
    model_seconds: float | None = None  # what the model took for the original, without the kit's waits and retries
    key: str | None = field(default=None, repr=False)  # of its reply in the cache


def _add[Number: (int, float)](left: Number | None, right: Number | None) -> Number | None:
    return None if left is None or right is None else left + right


@dataclass(frozen=True, slots=True)
class Totals:
    calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    dollars: float | None = 0.0
    seconds: float | None = field(default=0.0, compare=False)  # the models' own

    @property
    def tokens(self) -> int | None:
        return _add(self.input_tokens, self.output_tokens)

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.calls + other.calls,
            _add(self.input_tokens, other.input_tokens),
            _add(self.output_tokens, other.output_tokens),
            _add(self.dollars, other.dollars),
            _add(self.seconds, other.seconds),
        )

    def to_dict(self) -> dict[str, Any]:
        names = ("calls", "tokens", "input_tokens", "output_tokens", "dollars", "seconds")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        tokens = "tokens unknown" if self.tokens is None else f"{self.tokens:,} tokens"
        return f"{self.calls:,} call{'' if self.calls == 1 else 's'}, {tokens}, {format_dollars(self.dollars)}"


def format_dollars(dollars: float | None) -> str:
    if dollars is None:
        return "cost unknown"
    if 0 < dollars < 0.0001:
        return "under $0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


class Usage:
    """Totals by model and node. Its own figures are the billed ones; `replayed` and `total` hold the rest."""

    __slots__ = ("_cells",)

    def __init__(self, cells: Mapping[tuple[str, str, bool], Totals] | None = None) -> None:
        self._cells = dict(cells or {})  # keyed by model, node and whether the calls were replayed

    @classmethod
    def of(cls, calls: Iterable[Call]) -> Usage:
        usage = cls()
        for call in calls:
            totals = Totals(1, call.input_tokens, call.output_tokens, call.dollars, call.model_seconds)
            usage._count((call.model, call.node, call.replayed), totals)
        return usage

    def __add__(self, other: Usage) -> Usage:
        usage = Usage(self._cells)
        for key, totals in other._cells.items():
            usage._count(key, totals)
        return usage

    def _count(self, key: tuple[str, str, bool], totals: Totals) -> None:
        self._cells[key] = self._cells[key] + totals if key in self._cells else totals

    @property
    def billed(self) -> Totals:
        return sum((totals for (_, _, replayed), totals in self._cells.items() if not replayed), Totals())

    @property
    def replayed(self) -> Totals:
        return sum((totals for (_, _, replayed), totals in self._cells.items() if replayed), Totals())

    @property
    def total(self) -> Totals:
        return sum(self._cells.values(), Totals())

    @property
    def calls(self) -> int:
        return self.billed.calls

    @property
    def tokens(self) -> int | None:
        return self.billed.tokens

    @property
    def input_tokens(self) -> int | None:
        return self.billed.input_tokens

    @property
    def output_tokens(self) -> int | None:
        return self.billed.output_tokens

    @property
    def dollars(self) -> float | None:
        return self.billed.dollars

    @property
    def by_model(self) -> dict[str, Usage]:
        return self._split(0)

    @property
    def by_node(self) -> dict[str, Usage]:
        return self._split(1)

    def _split(self, position: int) -> dict[str, Usage]:
        parts: dict[str, Usage] = {}
        for key in sorted(self._cells):
            parts.setdefault(str(key[position]), Usage())._count(key, self._cells[key])
        return parts

    def to_dict(self) -> dict[str, Any]:
        breakdown = [
            {"model": model, "node": node, "replayed": replayed, **self._cells[model, node, replayed].to_dict()}
            for model, node, replayed in sorted(self._cells)
        ]
        return {
            **self.billed.to_dict(),
            "replayed": self.replayed.to_dict(),
            "breakdown": breakdown,
            "version": FORMAT_VERSION,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Usage:
        if data["version"] > FORMAT_VERSION:
            raise KitError(f"This usage record has format version {data['version']}. Upgrade the kit to read it.")
        return cls(
            {
                (cell["model"], cell["node"], cell["replayed"]): Totals(
                    cell["calls"], cell["input_tokens"], cell["output_tokens"], cell["dollars"], cell.get("seconds")
                )
                for cell in data["breakdown"]
            }
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self._cells == other._cells

    def __str__(self) -> str:
        replayed = self.replayed.calls
        return f"{self.billed}, and {replayed:,} replayed free" if replayed else str(self.billed)

    def __repr__(self) -> str:
        return f"Usage({self})"
