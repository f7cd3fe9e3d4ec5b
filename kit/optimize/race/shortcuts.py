"""Training a shortcut: logistic regression on a pool's vectors, and the two tests that pass a call to the model."""

import functools
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import softmax

from kit.bridge.nearest.index import nearest_of_each
from kit.bridge.tuning import Demo, Shortcut

MOST_LABELS = 1000
MOST_SEEN_ONCE = 0.05  # This share of the rows estimates how often a new row has a label that none had.
FOLDS = 5
SAMPLE = 3000  # Rows that are cross-validated.
SCALES = (3.0, 10.0, 30.0)  # Longer vectors weaken the penalty on the weights.
CLOSENESS = (0.0, 5.0, 10.0, 20.0)
SOFTENING = (1.0, 0.7, 0.5, 0.35)
SURENESS = (0.15, 0.5, 0.85)  # Of the way from chance to certainty.
UNFAMILIAR = 0.02  # The share of the training rows that are too far from all others to be answered.
LEAST_SHARE = 0.1
LEAST_GAIN = 0.4  # Of the way from always giving the commonest label to being always right.
DISTINCT_SHARES = 0.05


@dataclass(eq=False)
class Trained:
    """`share` of the calls are answered, and `accuracy` of those rightly, by cross-validation."""

    shortcut: Shortcut
    share: float
    accuracy: float


def train_shortcuts(vectors: np.ndarray, outputs: Sequence[Demo]) -> list[Trained]:
    """One classifier at a few thresholds, the lowest first. None unless the outputs are a closed set that it learns."""
    keys = [json.dumps(output, sort_keys=True) for output in outputs]
    _, firsts, classes, counts = np.unique(np.array(keys, object), True, True, True)
    if not 2 <= len(counts) <= MOST_LABELS or (counts == 1).sum() > MOST_SEEN_ONCE * len(keys):
        return []
    sample = np.random.default_rng(0).permutation(len(keys))[:SAMPLE]
    sample = sample[np.argsort(classes[sample], kind="stable")]  # So that each fold gets its share of each label.
    seen, wanted = vectors[sample], classes[sample]
    scale, closeness, softening, chances = _best_settings(seen, wanted, len(counts))
    confidences, is_right = chances.max(axis=1), chances.argmax(axis=1) == wanted
    nearest = np.array([np.partition(vectors @ vector, -2)[-2] for vector in seen[:: 1 + len(seen) // 1000]])
    shortcut = functools.partial(
        Shortcut,
        least_similarity=round(float(np.quantile(nearest, UNFAMILIAR)), 3),
        labels=[outputs[at] for at in firsts],
        weights=(softening * _fitted(vectors, classes, len(counts), scale)).round(2).tolist(),
        closeness=round(softening * closeness, 2),
    )
    chance, commonest = 1 / len(counts), counts.max() / len(keys)
    found: list[Trained] = []
    for threshold in (round(chance + (1 - chance) * sureness, 3) for sureness in SURENESS):
        share = float((is_sure := confidences >= threshold).mean())
        if share >= LEAST_SHARE and (not found or share < found[-1].share - DISTINCT_SHARES):
            accuracy = float(is_right[is_sure].mean())
            if accuracy >= commonest + LEAST_GAIN * (1 - commonest):
                found.append(Trained(shortcut(least_confidence=threshold), share, accuracy))
    return found


def _best_settings(vectors: np.ndarray, classes: np.ndarray, count: int) -> tuple[float, float, float, np.ndarray]:
    """With each row's probabilities from a classifier that has not seen it.

    They are chosen by log loss, so that a confidence can be read as a probability.
    """
    folds = [np.arange(len(classes)) % FOLDS == fold for fold in range(FOLDS)]
    linear, nearest = {scale: np.zeros((len(classes), count)) for scale in SCALES}, np.zeros((len(classes), count))
    for held in folds:
        nearest[held] = [nearest_of_each(row, classes[~held], count) for row in vectors[held] @ vectors[~held].T]
        for scale, scores in linear.items():
            weights = _fitted(vectors[~held], classes[~held], count, scale)
            scores[held] = vectors[held] @ weights[:, :-1].T + weights[:, -1]

    def chances(scale: float, closeness: float, softening: float) -> np.ndarray:
        return softmax(softening * (linear[scale] + closeness * nearest), axis=1)

    settings = product(SCALES, CLOSENESS, SOFTENING)
    best = max(settings, key=lambda each: np.log(chances(*each)[range(len(classes)), classes] + 1e-6).mean())
    return *best, chances(*best)


def _fitted(vectors: np.ndarray, classes: np.ndarray, count: int, scale: float) -> np.ndarray:
    """A row of weights for each class, with its bias last. A class that no row has is never chosen."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    weights, present = np.zeros((count, vectors.shape[1] + 1)), np.unique(classes)
    weights[:, -1] = -100
    weights[present] = 0
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(max_iter=200).fit(vectors * scale, classes)
        weights[present[-len(model.coef_) :]] = np.c_[model.coef_ * scale, model.intercept_]  # Two share one row.
    return weights
