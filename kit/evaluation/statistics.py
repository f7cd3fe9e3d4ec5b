"""95% intervals for scores in [0, 1], with the row as the unit, and the pass@k estimators."""

from collections.abc import Hashable, Iterable, Sequence
from math import ceil, comb, fsum, sqrt
from statistics import fmean, pvariance, stdev

from kit.errors import KitError

_TAIL = 0.025
_MOST_ROWS = 10**6


def mean_interval(row_scores: Iterable[float]) -> tuple[float, float]:
    """The 95% interval of the mean score.

    For scores of 0 and 1 this is the mid-P binomial interval (Lancaster, 1961), which averages the two Beta
    distributions behind Clopper and Pearson's. Those are the Bayesian bootstraps (Rubin, 1981) of the mean with one
    unseen row added at 0 or at 1, and the same two, each fitted with a Beta by its moments, serve for graded scores.
    The unseen row keeps the interval open when every score is equal, as at 0% and 100%.
    """
    scores = _checked(row_scores)
    if not scores:
        return 0.0, 1.0
    mean = fsum(scores) / len(scores)
    shapes = _shapes(len(scores), mean, fsum((score - mean) ** 2 for score in scores) / len(scores))
    return min(mean, _quantile(shapes, _TAIL)), max(mean, _quantile(shapes, 1 - _TAIL))


def paired_interval(before: Iterable[float], after: Iterable[float]) -> tuple[float, float]:
    """The 95% interval of the mean of `after - before`, where both hold the same rows in the same order.

    This is `mean_interval` on the differences, so the unseen row is a full loss or a full gain. On scores of 0 and 1
    it excludes zero about when McNemar's mid-P test rejects, however few rows differ.
    """
    old, new = _checked(before), _checked(after)
    if len(old) != len(new):
        raise KitError(f"A paired comparison needs the same rows on both sides, not {len(old)} and {len(new)}.")
    low, high = mean_interval((1 + b - a) / 2 for a, b in zip(old, new, strict=True))
    return 2 * low - 1, 2 * high - 1


def rows_to_rule_out(loss: float, gaps: Sequence[float]) -> int | None:
    """How many rows with differences like `gaps` would put `paired_interval` above `-loss`. None if no number would."""
    halves = [(1 + gap) / 2 for gap in gaps]
    mean, variance, rows = fmean(halves), pvariance(halves), len(gaps)
    while 2 * _quantile(_shapes(rows, mean, variance), _TAIL) - 1 <= -loss:
        if (rows := ceil(1.05 * rows)) > _MOST_ROWS:
            return None
    return rows


def ratio_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of `sum(after) / sum(before)` for paired amounts, such as costs. None for a single row.

    This is the usual one for a ratio estimator (Cochran, Sampling Techniques, chapter 6), with Student's t.
    """
    from scipy.special import stdtrit

    if len(before) < 2:
        return None
    ratio = fsum(after) / fsum(before)
    error = stdev(b - ratio * a for a, b in zip(before, after, strict=True)) / sqrt(len(before)) / fmean(before)
    margin = float(stdtrit(len(before) - 1, 1 - _TAIL)) * error
    return max(0.0, ratio - margin), ratio + margin


def unit_means(scores: Iterable[tuple[Hashable, float]]) -> list[float]:
    """One score for each unit, from pairs of a unit and a score. Copies of a row are no new evidence."""
    units: dict[Hashable, list[float]] = {}
    for unit, score in scores:
        units.setdefault(unit, []).append(score)
    return [fsum(found) / len(found) for found in units.values()]


def pass_at_k(passes: int, trials: int, k: int) -> float:
    """One row's chance of at least one pass in k tries: the unbiased estimator of Chen et al. (2021)."""
    return 1 - pass_all_k(trials - passes, trials, k)


def pass_all_k(passes: int, trials: int, k: int) -> float:
    """One row's chance of k passes in k tries, written pass^k: the unbiased estimator of Yao et al. (2024)."""
    if not (1 <= k <= trials and 0 <= passes <= trials):
        raise KitError(f"With {trials} trials, k must be from 1 to {trials} and the passes from 0 to {trials}.")
    return comb(passes, k) / comb(trials, k)


def _checked(row_scores: Iterable[float]) -> list[float]:
    scores = [float(score) for score in row_scores]
    for score in scores:
        if not 0 <= score <= 1:
            raise KitError(f"Scores must lie between 0 and 1, but one is {score}. Scale the metric.")
    return scores


def _shapes(rows: int, mean: float, variance: float) -> list[tuple[float, float]]:
    """The Betas for scores with these moments and one more, at 0 and at 1."""
    share = 1 / (rows + 1)
    return [
        _bootstrap_beta(rows + 1, mean + share * gap, (1 - share) * (variance + share * gap**2))
        for gap in (0 - mean, 1 - mean)
    ]


def _bootstrap_beta(rows: int, mean: float, spread: float) -> tuple[float, float]:
    """The Beta shapes with the mean and variance of the Bayesian bootstrap of some scores' mean."""
    # A mean of exactly 0 or 1, or no spread, is a point mass; the bounds make it a very narrow Beta.
    mean, variance = min(max(mean, 1e-12), 1 - 1e-12), spread / (rows + 1)
    weight = min(mean * (1 - mean) / max(variance, 1e-30) - 1, 1e9)
    return mean * weight, (1 - mean) * weight


def _quantile(shapes: Sequence[tuple[float, float]], probability: float) -> float:
    """The quantile of an even mixture of Betas, by bisection: `scipy.optimize` is slow to import."""
    from scipy.special import betainc

    low, high = 0.0, 1.0
    for _ in range(36):
        middle = (low + high) / 2
        if fsum(betainc(a, b, middle) for a, b in shapes) / len(shapes) < probability:
            low = middle
        else:
            high = middle
    return (low + high) / 2
