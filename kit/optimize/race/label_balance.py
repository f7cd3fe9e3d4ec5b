"""Which labels the model gives too seldom or too often, and the share of the demos that would correct it.

A model leans to the labels that its demos show most (Zhao and others, Calibrate Before Use, 2021).
"""

from collections import Counter
from collections.abc import Iterable

from kit.evaluation.rows import Row
from kit.optimize.labels import Tag, tags_of
from kit.optimize.race.site_labels import SiteLabels

PRIOR_ROWS = 1.5  # Right answers assumed for each label, so that one miss moves little.
STRENGTH = 1.5
MOST_SHARE = 3.0


def label_shares(runs: Iterable[Row], fields: list[str], sites: SiteLabels | None = None) -> dict[Tag, float]:
    """Above 1 for a label that was wanted more often than it was given."""
    wanted: Counter[Tag] = Counter()
    given: Counter[Tag] = Counter()
    for run in runs:
        if run.prediction is not None:
            wanted.update(tags_of(run.example, fields))
            given.update(tags_of(run.example if run.passed else run.prediction, fields))
            if sites and (labels := sites.of_row(run.example)):
                wanted.update(labels)
                given.update(labels if run.passed else sites.of_run(run))
    ratios = {tag: (wanted[tag] + PRIOR_ROWS) / (given[tag] + PRIOR_ROWS) for tag in wanted | given}
    return {tag: min(max(ratio**STRENGTH, 1 / MOST_SHARE), MOST_SHARE) for tag, ratio in ratios.items()}
