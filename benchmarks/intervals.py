"""Coverage of the intervals and false gains of the comparison, by seeded simulation: python -m benchmarks.intervals"""

from collections.abc import Callable
from functools import cache

import numpy as np

from kit.evaluation.statistics import mean_interval, paired_interval

SIZES = (5, 10, 30, 100, 300)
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


def textbook(values: np.ndarray) -> tuple[float, float]:
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return values.mean() - margin, values.mean() + margin


def of_scores(scores: np.ndarray) -> tuple[float, float]:
    return mean_interval(scores.tolist())


def of_differences(differences: np.ndarray) -> tuple[float, float]:
    return paired_interval(np.maximum(-differences, 0).tolist(), np.maximum(differences, 0).tolist())


def simulate(
    interval: Callable[[np.ndarray], tuple[float, float]], truth: float, draw: Draw, rows: int, draws: int = 2000
) -> tuple[float, float]:
    """The share of intervals that hold the truth, and the share that lie wholly above zero."""
    rng = np.random.default_rng(rows)
    remembered = cache(lambda sample: interval(np.array(sample)))
    low, high = np.array([remembered(tuple(np.sort(draw(rng, rows)).tolist())) for _ in range(draws)]).T
    return float(np.mean((low <= truth) & (truth <= high))), float(np.mean(low > 0))


def table(
    title: str, cases: dict[str, tuple[float, Draw]], interval: Callable[..., tuple[float, float]], column: int
) -> None:
    print(f"| {title} | " + " | ".join(f"{rows} rows" for rows in SIZES) + " |\n" + "| --- " * (len(SIZES) + 1) + "|")
    for name, (truth, draw) in cases.items():
        pairs = [[simulate(way, truth, draw, rows)[column] for way in (interval, textbook)] for rows in SIZES]
        print(f"| {name} | " + " | ".join(f"{100 * ours:.1f} ({100 * usual:.1f})" for ours, usual in pairs) + " |")
    print()


if __name__ == "__main__":
    print("Percent of 2,000 draws. In brackets: the textbook mean ± 1.96 standard errors.\n")
    table("Score covered", SCORES, of_scores, 0)
    table("Difference covered", DIFFERENCES, of_differences, 0)
    table('Called "better"', DIFFERENCES, of_differences, 1)
