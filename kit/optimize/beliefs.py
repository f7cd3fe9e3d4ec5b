"""What the scores so far say about every candidate, run or not.

A score is modelled as the sum of the row's difficulty, the worth of each predictor's prompt, and a slip particular to
that prompt and row. Prompts that share demos, instructions or shape have related worth, so each run informs its
relatives, and candidates that saw different rows can still be compared. This is Gaussian process regression
(Rasmussen and Williams, Gaussian Processes for Machine Learning, chapter 2).
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from kit.optimize.candidates import Candidate, Prompt
from kit.optimize.demos import Demo

Stretch = tuple[np.ndarray, np.ndarray]

# Variances, as shares of the variance of one score.
USUAL_SLIP = 0.45
NOISE = 0.01
LUCK = 0.008
DEMOS = 0.016
SHAPE = 0.012
INSTRUCTIONS = 0.03
HAVING_DEMOS = 0.1
USUAL_SLIP_PAIRS = 40  # The evidence that it takes to outweigh USUAL_SLIP.
# The gain expected before any evidence, in standard deviations of one score.
GAIN_OF_DEMOS = 0.1
GAIN_A_DOUBLING = 0.04


class Beliefs:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._place = {candidate: place for place, candidate in enumerate(candidates)}
        alike = [_likeness([candidate.prompts[name] for candidate in candidates]) for name in candidates[0].prompts]
        worth, self._slips = np.mean(alike, axis=0)
        worth = worth + 1  # The level that all candidates share is unknown too.
        prior = np.array([np.mean([_prior(prompt) for prompt in c.prompts.values()]) for c in candidates])
        every_score = np.array([row.score for candidate in candidates for row in candidate.rows])
        self._level, self._scale = float(every_score.mean()), max(float(every_score.std()), 1e-3)
        stretches = [
            (who, (scores - self._level) / self._scale - prior[who, None]) for who, scores in _stretches(candidates)
        ]
        self._slip = _slip_share(stretches, self._slips)

        # Rows are independent once the worths are given, so each stretch adds its evidence on its own.
        precision, evidence = np.zeros_like(worth), np.zeros_like(prior)
        for who, surprises in stretches:
            pairs = np.ix_(who, who)
            inverse = np.linalg.inv(1 - self._slip * (1 - self._slips[pairs]) + NOISE * np.eye(len(who)))
            precision[pairs] += surprises.shape[1] * inverse
            evidence[who] += inverse @ surprises.sum(axis=1)
        shrink = np.linalg.inv(np.eye(len(candidates)) + precision @ worth)
        self._pull = shrink @ evidence
        self._mean, self._covariance = prior + worth @ self._pull, worth @ shrink

    def estimate(self, candidate: Candidate) -> float:
        # Rounded, so that the last bits of a linear solver decide nothing.
        return round(self._level + self._scale * float(self._mean[self._place[candidate]]), 9)

    def promise(self, challenger: Candidate, leader: Candidate, rows: float) -> float:
        """The gain to expect from comparing the two on so many more rows and keeping the better one."""
        one, other = self._place[challenger], self._place[leader]
        doubt = self._covariance[one, one] + self._covariance[other, other] - 2 * self._covariance[one, other]
        noise = 2 * (self._slip * (1 - self._slips[one, other]) + NOISE) / rows
        swing = max(doubt / math.sqrt(doubt + noise), 1e-9)
        gap = -abs(self._mean[one] - self._mean[other]) / swing
        return round(self._scale * swing * (gap * NormalDist().cdf(gap) + NormalDist().pdf(gap)), 12)

    def demo_worth(self, name: str) -> dict[Demo, float]:
        """How much each demo seems to help this predictor, in standard deviations of a demo's worth."""
        worth: dict[Demo, float] = defaultdict(float)
        for candidate, pull in zip(self._candidates, self._pull, strict=True):
            demos = candidate.prompts[name].demos
            for demo in demos:
                worth[demo] += round(float(pull), 9) * math.sqrt(DEMOS / len(candidate.prompts) / len(demos))
        return worth


def _stretches(candidates: Sequence[Candidate]) -> Iterator[Stretch]:
    """The rows, cut wherever a candidate stopped: who ran each stretch, and a line of scores for each of them."""
    for start, end in pairwise(sorted({0, *(len(candidate.rows) for candidate in candidates)})):
        who = [place for place, candidate in enumerate(candidates) if len(candidate.rows) >= end]
        yield np.array(who), np.array([[row.score for row in candidates[place].rows[start:end]] for place in who])


def _slip_share(stretches: Sequence[Stretch], slips: np.ndarray) -> float:
    """The share of a score's variance that changes with the prompt, from how far candidates disagree on a row."""
    disagreement = sum(((scores[:, None] - scores) ** 2).sum() / 2 for _, scores in stretches)
    pairs = sum(scores.shape[1] * (1 - slips[np.ix_(who, who)]).sum() for who, scores in stretches)
    return float(np.clip((disagreement + USUAL_SLIP_PAIRS * USUAL_SLIP) / (pairs + USUAL_SLIP_PAIRS), 0.1, 0.95))


def _prior(prompt: Prompt) -> float:
    if not prompt.demos:
        return 0.0
    return GAIN_OF_DEMOS + GAIN_A_DOUBLING * math.log2(min(prompt.worked or len(prompt.demos), 32))


def _likeness(prompts: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray]:
    """For one predictor's prompts: the covariance of their worth, and the correlation of their slips on a row."""
    sets = [frozenset(prompt.demos) for prompt in prompts]
    counts = np.array([len(demos) for demos in sets])
    holds = np.array([[demo in demos for demos in sets] for demo in frozenset().union(*sets)], float)
    holds = holds.reshape(-1, len(sets))
    overlap = holds.T @ holds / np.sqrt(np.outer(counts, counts)).clip(min=1)
    same, same_instructions = _equal(prompts), _equal([prompt.instructions for prompt in prompts])
    both_have_demos = _equal([bool(demos) for demos in sets])
    doublings = np.log2(1 + counts)
    same_kinds = _equal([frozenset(demo.worked for demo in demos) for demos in sets])
    shape = same_kinds * np.exp(-((doublings[:, None] - doublings) ** 2) / 4)
    worth = LUCK * same + DEMOS * overlap + SHAPE * shape
    worth += INSTRUCTIONS * same_instructions + HAVING_DEMOS * both_have_demos
    return worth, 0.6 * same + 0.2 * overlap + 0.2 * both_have_demos


def _equal(values: Sequence[object]) -> np.ndarray:
    numbers: dict[object, int] = {}
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    return codes[:, None] == codes
