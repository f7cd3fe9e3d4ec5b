"""Coverage of the intervals and false verdicts, by seeded simulation: python -m benchmarks.intervals"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kit.evaluation.statistics import mean_interval, paired_interval
from kit.optimize.cost.goal import TOLERANCE

SIZES = (10, 30, 100, 300)
Interval = Callable[[np.ndarray], tuple[float, float]]
Draw = Callable[[np.random.Generator, int], np.ndarray]


def flips(up: float, down: float) -> Draw:
    return lambda rng, n: rng.choice([1.0, -1.0, 0.0], n, p=[up, down, 1 - up - down])


def rerun(rng: np.random.Generator, n: int) -> np.ndarray:
    chance = rng.beta(1, 1, n)
    return (rng.binomial(3, chance) - rng.binomial(3, chance)) / 3


# Each entry is the true mean and a way to draw rows.
SCORES: dict[str, tuple[float, Draw]] = {
    "Pass or fail, 50%": (0.5, lambda rng, n: rng.binomial(1, 0.5, n)),
    "Pass or fail, 90%": (0.9, lambda rng, n: rng.binomial(1, 0.9, n)),
    "Pass or fail, 2%": (0.02, lambda rng, n: rng.binomial(1, 0.02, n)),
    "Graded, mostly near 0 or 1": (0.6, lambda rng, n: rng.beta(0.3, 0.2, n)),
    "Graded, bell-shaped": (0.5, lambda rng, n: rng.beta(2, 2, n)),
    "0.9, but 0 on one row in ten": (0.81, lambda rng, n: 0.9 * rng.binomial(1, 0.9, n)),
    "Mean of 5 trials a row": (0.75, lambda rng, n: rng.binomial(5, rng.beta(1.5, 0.5, n)) / 5),
}
DIFFERENCES: dict[str, tuple[float, Draw]] = {
    "No gain, 40% of rows differ": (0.0, flips(0.2, 0.2)),
    "No gain, 4% of rows differ": (0.0, flips(0.02, 0.02)),
    "No gain, mean of 3 trials a row": (0.0, rerun),
    "No gain, +0.1 often and -0.9 rarely": (0.0, lambda rng, n: rng.choice([0.1, -0.9], n, p=[0.9, 0.1])),
    "Gain of 10 points, no row lost": (0.1, flips(0.1, 0.0)),
    "Gain of 25 points": (0.25, flips(0.3, 0.05)),
}
LOSSES: dict[str, tuple[float, Draw]] = {
    "5 points worse, no row gained": (-0.05, flips(0, 0.05)),
    "5 points worse, 55% of rows differ": (-0.05, flips(0.25, 0.3)),
    "The same on every row": (0.0, flips(0, 0)),
}
SHOWN_SCORES = ("Pass or fail, 50%", "Pass or fail, 90%", "Graded, mostly near 0 or 1")
SHOWN_GAINS = ("Gain of 10 points, no row lost",)
SHOWN_TIES = ("No gain, 40% of rows differ", "No gain, +0.1 often and -0.9 rarely")


def textbook(values: np.ndarray) -> tuple[float, float]:
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return values.mean() - margin, values.mean() + margin


def of_scores(scores: np.ndarray) -> tuple[float, float]:
    return mean_interval(scores.tolist())


def of_differences(differences: np.ndarray) -> tuple[float, float]:
    return paired_interval(np.maximum(-differences, 0).tolist(), np.maximum(differences, 0).tolist())


def simulate(interval: Interval, truth: float, draw: Draw, rows: int, draws: int = 2000) -> tuple[float, float]:
    """The share of intervals that hold the truth, and the share that lie wholly above zero."""
    rng = np.random.default_rng(rows)
    remembered = cache(lambda sample: interval(np.array(sample)))
    low, high = np.array([remembered(tuple(np.sort(draw(rng, rows)).tolist())) for _ in range(draws)]).T
    return float(np.mean((low <= truth) & (truth <= high))), float(np.mean(low > 0))


def shifted(interval: Interval) -> Interval:
    """Above zero where it rules out a loss of the default tolerance, which is the verdict "as good"."""
    return lambda values: (interval(values)[0] + TOLERANCE, 1.0)


def main() -> None:
    scores, differences, as_good = (
        (of_scores, textbook),
        (of_differences, textbook),
        (shifted(of_differences), shifted(textbook)),
    )
    cases: list[tuple[str, Any, Any, int]] = [
        (f"Score covered: {name.lower()}", scores, SCORES[name], 0) for name in SHOWN_SCORES
    ]
    cases += [(f"Difference covered: {name.lower()}", differences, DIFFERENCES[name], 0) for name in SHOWN_GAINS]
    cases += [(f'Called "better": {name.lower()}', differences, DIFFERENCES[name], 1) for name in SHOWN_TIES]
    cases += [(f'Called "as good": {name.lower()}', as_good, case, 1) for name, case in LOSSES.items()]
    print(
        "| Percent of draws | "
        + " | ".join(f"{rows} rows" for rows in SIZES)
        + " |\n"
        + "| --- " * (len(SIZES) + 1)
        + "|"
    )
    for name, ways, (truth, draw), column in cases:
        pairs = [[simulate(way, truth, draw, rows)[column] for way in ways] for rows in SIZES]
        print(f"| {name} | " + " | ".join(f"{100 * ours:.1f} ({100 * usual:.1f})" for ours, usual in pairs) + " |")


if __name__ == "__main__":
    main()
