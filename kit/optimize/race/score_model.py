"""What the scores so far say about every candidate, run or not.

A score is modelled as the sum of the row's difficulty, the effect of each predictor's prompt, and an interaction
of that prompt with that row. Prompts that share demos, instructions or shape have related effects, so each run informs
its relatives, and candidates that saw different rows can still be compared. This is Gaussian process regression
(Rasmussen and Williams, Gaussian Processes for Machine Learning, chapter 2).
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from kit.optimize.race.candidates import Candidate, Prompt
from kit.optimize.race.coverage import Demo

Block = tuple[np.ndarray, np.ndarray]

# Variances, as shares of the variance of one score.
USUAL_INTERACTION = 0.45
NOISE = 0.01
WHOLE_PROMPT = 0.008
DEMOS = 0.016
SHAPE = 0.012
INSTRUCTIONS = 0.03
HAVING_DEMOS = 0.1
OPTION = 0.1
ALL_OPTIONS = 0.03
NEAREST = 0.1
SHORTCUT = 0.1
MODEL = 0.5
MODEL_WITH_DEMOS = 0.2  # A weak model may need the demos that a strong one does without.
PRIOR_PAIRS = 40  # The evidence that it takes to outweigh USUAL_INTERACTION.
# The gain expected before any evidence, in standard deviations of one score.
GAIN_OF_DEMOS = 0.1
GAIN_A_DOUBLING = 0.04
GAIN_OF_AGREEMENT = 0.4


class ScoreModel:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._index = {candidate: index for index, candidate in enumerate(candidates)}
        kernels = [_kernels([candidate.prompts[name] for candidate in candidates]) for name in candidates[0].prompts]
        effects, self._correlation = np.mean(kernels, axis=0)
        if names := candidates[0].options:
            same = [_equal([repr(candidate.options[name]) for candidate in candidates]) for name in names]
            effects = effects + OPTION * np.sum(same, axis=0) + ALL_OPTIONS * np.all(same, axis=0)
            self._correlation = self._correlation * (1 + np.all(same, axis=0)) / 2
        effects = effects + 1  # The level that all candidates share is unknown too.
        prior = np.array([np.mean([_prior(prompt) for prompt in c.prompts.values()]) for c in candidates])
        every_score = np.array([score for candidate in candidates for score in candidate.scores])
        self._level, self._scale = float(every_score.mean()), max(float(every_score.std()), 1e-3)
        blocks = [
            (members, (scores - self._level) / self._scale - prior[members, None])
            for members, scores in _blocks(candidates)
        ]
        self._interaction = _interaction_share(blocks, self._correlation)

        # Rows are independent once the effects are given, so each block adds its evidence on its own.
        precision, evidence = np.zeros_like(effects), np.zeros_like(prior)
        for members, residuals in blocks:
            pairs = np.ix_(members, members)
            inverse = np.linalg.inv(
                1 - self._interaction * (1 - self._correlation[pairs]) + NOISE * np.eye(len(members))
            )
            precision[pairs] += residuals.shape[1] * inverse
            evidence[members] += inverse @ residuals.sum(axis=1)
        shrink = np.linalg.inv(np.eye(len(candidates)) + precision @ effects)
        self._weights = shrink @ evidence
        self._mean, self._covariance = prior + effects @ self._weights, effects @ shrink

    def estimate(self, candidate: Candidate) -> float:
        # Rounded, so that the last bits of a linear solver decide nothing.
        return round(self._level + self._scale * float(self._mean[self._index[candidate]]), 9)

    def gap(self, candidate: Candidate, rival: Candidate) -> tuple[float, float]:
        """The mean and variance of the true difference in their scores."""
        pair, signs = [self._index[candidate], self._index[rival]], np.array([self._scale, -self._scale])
        return float(signs @ self._mean[pair]), float(signs @ self._covariance[np.ix_(pair, pair)] @ signs)

    def expected_gain(self, challenger: Candidate, leader: Candidate, rows: float) -> float:
        """The gain to expect from comparing the two on so many more rows and keeping the better one."""
        one, other = self._index[challenger], self._index[leader]
        variance = self._covariance[one, one] + self._covariance[other, other] - 2 * self._covariance[one, other]
        noise = 2 * (self._interaction * (1 - self._correlation[one, other]) + NOISE) / rows
        spread = max(variance / math.sqrt(variance + noise), 1e-9)
        gap = -abs(self._mean[one] - self._mean[other]) / spread
        return round(self._scale * spread * (gap * NormalDist().cdf(gap) + NormalDist().pdf(gap)), 12)

    def demo_effects(self, name: str) -> dict[Demo, float]:
        """How much each demo seems to help this predictor, in standard deviations of a demo's effect."""
        effects: dict[Demo, float] = defaultdict(float)
        for candidate, weight in zip(self._candidates, self._weights, strict=True):
            demos = candidate.prompts[name].demos
            for demo in demos:
                effects[demo] += round(float(weight), 9) * math.sqrt(DEMOS / len(candidate.prompts) / len(demos))
        return effects


def _blocks(candidates: Sequence[Candidate]) -> Iterator[Block]:
    """The rows, cut wherever a candidate stopped: which candidates ran each block, and their scores."""
    for start, end in pairwise(sorted({0, *(len(candidate.scores) for candidate in candidates)})):
        members = [index for index, candidate in enumerate(candidates) if len(candidate.scores) >= end]
        yield np.array(members), np.array([candidates[index].scores[start:end] for index in members])


def _interaction_share(blocks: Sequence[Block], correlation: np.ndarray) -> float:
    """The share of a score's variance that changes with the prompt, from how far candidates disagree on a row."""
    disagreement = sum(((scores[:, None] - scores) ** 2).sum() / 2 for _, scores in blocks)
    pairs = sum(scores.shape[1] * (1 - correlation[np.ix_(members, members)]).sum() for members, scores in blocks)
    return float(np.clip((disagreement + PRIOR_PAIRS * USUAL_INTERACTION) / (pairs + PRIOR_PAIRS), 0.1, 0.95))


def _prior(prompt: Prompt) -> float:
    if not (count := (prompt.worked or len(prompt.demos)) + prompt.nearest):
        return 0.0
    from_pool = GAIN_OF_AGREEMENT * prompt.pooled.agreement if prompt.pooled else 0
    return GAIN_OF_DEMOS + GAIN_A_DOUBLING * math.log2(min(count, 32)) + from_pool


def _kernels(prompts: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray]:
    """For one predictor's prompts: the covariance of their effects, and the correlation of their interactions."""
    sets = [
        frozenset((*prompt.demos, *range(prompt.nearest))) for prompt in prompts
    ]  # A neighbour is known by its rank.
    counts = np.array([len(demos) for demos in sets])
    holds = np.array([[demo in demos for demos in sets] for demo in frozenset().union(*sets)], float)
    holds = holds.reshape(-1, len(sets))
    overlap = holds.T @ holds / np.sqrt(np.outer(counts, counts)).clip(min=1)
    same, same_instructions = _equal(prompts), _equal([(p.instructions, p.drops_own_demos) for p in prompts])
    both_have_demos = _equal([bool(demos) for demos in sets])
    doublings = np.log2(1 + counts)
    same_kinds = _equal([frozenset(demo.worked for demo in prompt.demos) for prompt in prompts])
    shape = same_kinds * np.exp(-((doublings[:, None] - doublings) ** 2) / 4)
    effects = WHOLE_PROMPT * same + DEMOS * overlap + SHAPE * shape
    effects += INSTRUCTIONS * same_instructions + HAVING_DEMOS * both_have_demos
    if not (same_model := _equal([prompt.model for prompt in prompts])).all():
        effects += same_model * (MODEL + MODEL_WITH_DEMOS * both_have_demos)
    nearest = np.array([bool(prompt.nearest) for prompt in prompts])
    answered = np.array([prompt.shortcut.share if prompt.shortcut else 0 for prompt in prompts])
    # A prompt matters only in the calls that reach the model, and a lower threshold answers all that a higher one does.
    asked, both_answer = np.sqrt(np.outer(1 - answered, 1 - answered)), np.minimum.outer(answered, answered)
    effects = asked * (effects + NEAREST * np.outer(nearest, nearest)) + SHORTCUT * both_answer
    return effects, asked * (0.6 * same + 0.2 * overlap + 0.2 * both_have_demos) + both_answer


def _equal(values: Sequence[object]) -> np.ndarray:
    numbers: dict[object, int] = {}
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    return codes[:, None] == codes
