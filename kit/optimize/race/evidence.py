"""Whether one candidate beats another by more than luck, from their differences in score on the same rows."""

import math
from collections.abc import Sequence
from statistics import fmean

# In standard errors. The first is high because it is tried after every batch, on a leader picked for its score.
CLEARLY_AHEAD = 2.5
PROBABLY_AHEAD = 1.4
BEHIND = -1.5
LARGE_GAIN = 0.2  # Taken on trust when the rows run out, as they do in a tiny data set.
ROWS_FOR_A_TIE = 80  # On few rows, two candidates may tie only because all are easy or all hard.


def is_settled(gaps: Sequence[float]) -> bool:
    """Whether more rows would be wasted."""
    return not BEHIND < _lead(gaps) < CLEARLY_AHEAD or (len(gaps) >= ROWS_FOR_A_TIE and _lead(gaps) <= 0)


def shows_gain(gaps: Sequence[float]) -> bool:
    return _lead(gaps) >= PROBABLY_AHEAD or fmean(gaps) >= LARGE_GAIN


def shows_clear_gain(gaps: Sequence[float]) -> bool:
    return _lead(gaps) >= CLEARLY_AHEAD


def _lead(gaps: Sequence[float]) -> float:
    """In standard errors, were each gap as likely to have the other sign. For pass or fail, McNemar's statistic."""
    return round(sum(gaps) / (math.hypot(*gaps) or 1), 9)
