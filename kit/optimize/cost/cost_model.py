"""What a candidate costs a row, run or not, from what its call sites have cost so far."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from kit.errors import KitError
from kit.evaluation.costs import Unit
from kit.evaluation.rows import Row
from kit.optimize.cost.goal import PRICE_MEND
from kit.optimize.race.candidates import Candidate, Prompt

OWN_PATH_ROWS = 20  # From so many rows on, a candidate's own count of calls is trusted: a weak model may loop more.


class CostModel:
    """Replayed calls keep their price and time, so a resumed search makes the same choices."""

    def __init__(self, unit: Unit, nodes: Mapping[str, str], size: Callable[[str, Prompt], int]) -> None:
        """`nodes` has the node of each call site, and `size` gives the characters of a prompt."""
        self.unit, self._nodes, self.size = unit, nodes, size
        self._seen: dict[str, dict[Prompt, list[float]]] = {name: {} for name in nodes}
        self._calls: defaultdict[Candidate | None, Counter[str]] = defaultdict(Counter)  # None is all of them.
        self._untuned: list[float] = []  # Each row's cost outside any call site.
        self._outside = 0.0
        self._known: dict[tuple[str, Prompt], float] = {}

    def learn(self, candidate: Candidate, rows: Sequence[Row]) -> None:
        self._known.clear()
        for row in rows:
            calls = Counter(name for name, _, _ in row.trace if name in self._nodes)
            asked = calls - Counter(row.shortcuts)
            shares, untuned = self._shares(candidate.prompts, asked, row)
            for name, count in asked.items():
                self._seen[name].setdefault(_as_sent(candidate.prompts[name]), []).append(shares[name] / count)
            self._calls[candidate].update(asked)
            self._calls[None].update(calls)
            self._untuned.append(untuned)
        self._outside = fmean(self._untuned)

    def of(self, candidate: Candidate) -> float:
        def calls(name: str, prompt: Prompt) -> float:
            if len(candidate.rows) >= OWN_PATH_ROWS:
                return self._calls[candidate][name] / len(candidate.rows)
            return (
                self._calls[None][name] / len(self._untuned) * (1 - (prompt.shortcut.share if prompt.shortcut else 0))
            )

        sites = (calls(name, prompt) * self._a_call(name, prompt) for name, prompt in candidate.prompts.items())
        return sum(sites) + self._outside

    def _shares(self, prompts: Mapping[str, Prompt], calls: Counter[str], row: Row) -> tuple[Counter[str], float]:
        """Usage is kept by node and model. Call sites that have both in common share it by their prompts' lengths."""
        shares, untuned = Counter[str](), 0.0
        for node, usage in row.usage.by_node.items():
            here = {name: (lm := prompts[name].model) and lm.model for name in calls if self._nodes[name] == node}
            for model, used in usage.by_model.items():
                if (amount := getattr(used.total, self.unit)) is None:
                    raise KitError(
                        f"A reply of {model} had no price or token counts, so its cost is unknown. {PRICE_MEND}"
                    )
                names = [name for name in here if here[name] == model]
                names = names or [name for name in here if here[name] not in usage.by_model]
                weights = {name: calls[name] * self.size(name, prompts[name]) for name in names}
                shares.update({name: amount * weight / sum(weights.values()) for name, weight in weights.items()})
                untuned += 0 if names or row.error else amount
        return shares, untuned

    def _a_call(self, name: str, prompt: Prompt) -> float:
        if (name, prompt) not in self._known:
            seen = self._seen[name].get(sent := _as_sent(prompt))
            self._known[name, prompt] = self._usual(seen) if seen else self._guess(name, sent)
        return self._known[name, prompt]

    def _usual(self, costs: list[float]) -> float:
        """A prompt's first call also reads its demos, which a server then keeps, so the slowest is left out."""
        return fmean(sorted(costs)[:-1] if self.unit == "seconds" and len(costs) > 2 else costs)

    def _guess(self, name: str, prompt: Prompt) -> float:
        """By length, from this model's other prompts here, or else from its prompts anywhere."""
        for sites in ([name], self._seen):
            alike = [(site, other) for site in sites for other in self._seen[site] if other.model is prompt.model]
            if points := sorted((self.size(*each), self._a_call(*each)) for each in alike):
                size, (shortest, least) = self.size(name, prompt), points[0]
                sizes, costs = zip(*points, strict=True)
                return least * size / shortest if size < shortest else float(np.interp(size, sizes, costs))
        return 0.0


def _as_sent(prompt: Prompt) -> Prompt:
    """What the model gets of it, when no shortcut answers."""
    return replace(prompt, shortcut=None, pooled=prompt.pooled if prompt.nearest else None)
