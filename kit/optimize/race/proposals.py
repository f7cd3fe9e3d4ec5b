"""Which candidates enter the race: a varied first set, then variations on whichever leads."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kit.optimize.labels import Tag, interleave
from kit.optimize.race.candidates import Candidate, Prompt, describe
from kit.optimize.race.coverage import Demo
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.race.evidence import shows_clear_gain
from kit.optimize.race.label_balance import label_shares
from kit.optimize.race.pooling import Pooled
from kit.optimize.race.score_model import ScoreModel

# Each first candidate's (worked demos, all demos): where the labels hold all of a predictor's fields, and where not.
FIRST_SHAPES = [
    ((0, 16), (6, 6)),
    ((0, 24), (4, 16)),
    ((12, 12), (8, 8)),  # A label that the model reached by itself is seldom a wrong one.
    ((4, 4), (3, 3)),
    ((0, 16), (6, 6)),
]
FEW = 4
STRONG_AGREEMENT = 0.4  # Of neighbours. Beyond it, fixed demos get only two first candidates.
LARGEST_PROMPT = 40_000  # Characters of demos.
RUNNERS_UP = 3  # The runners-up whose prompts the leader may borrow.
# These move the logarithm of a demo's weights.
VARIETY = 0.6
TRUST = 4.0  # For each standard deviation of learned worth.
FULL_TRUST = 40.0  # So high that the demos that have done best are simply taken.
ALREADY_USED = -1.0


class Proposer:
    def __init__(
        self,
        pool: DemoPool,
        wordings: Sequence[Mapping[str, str]],
        rng: random.Random,
        pool_sites: Callable[[], dict[str, Pooled]] = dict,
    ) -> None:
        self._pool_sites = pool_sites  # Called only if the uncompiled program leaves something to gain.
        self.pooled: dict[str, Pooled] = {}
        self._pool, self._wordings, self._rng = pool, wordings, rng
        self._uncompiled = dict.fromkeys(pool.signatures, Prompt())
        self._shares: dict[Tag, float] = {}

    def first_candidates(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """The uncompiled program, then the others, likeliest first in case a budget cuts the round short.

        `candidates` grows as they are run, and each is drawn in the light of those before it.
        """
        yield Candidate("uncompiled", self._uncompiled)
        drawn: list[dict[str, Prompt]] = []
        self.pooled = self._pool_sites()
        if self.pooled:
            yield from self._first_pooled()
        strong = {name for name, pooled in self.pooled.items() if pooled.agreement >= STRONG_AGREEMENT}
        for labelled_shape, worked_shape in FIRST_SHAPES[:: 3 if strong == self._pool.signatures.keys() else 1]:
            self._learn_from(candidates)
            prompts = {}
            for name in self._pool.signatures:
                shape = labelled_shape if self._pool.labels_suffice(name) else worked_shape
                used = {demo: ALREADY_USED for earlier in drawn for demo in earlier[name].demos}
                prompts[name] = Prompt(self._draw(name, *self._widened(name, *shape), used))
            drawn.append(prompts)
            yield _named(prompts)
        if own := self._pool.has_own_demos:
            yield _named({name: replace(prompt, drops_own_demos=name in own) for name, prompt in drawn[0].items()})
        for wording, base in zip(self._wordings, (drawn[0], self._uncompiled), strict=False):
            yield _named({name: replace(prompt, instructions=wording.get(name, "")) for name, prompt in base.items()})

    def _first_pooled(self) -> Iterator[Candidate]:
        prompts = {
            name: Prompt(pooled=pooled, nearest=pooled.count) if pooled else Prompt(self._first_draw(name))
            for name in self._pool.signatures
            for pooled in [self.pooled.get(name)]
        }
        yield _named(prompts)
        shortcuts = {name: pooled.shortcuts[0] for name, pooled in self.pooled.items() if pooled.shortcuts}
        yield _named({name: replace(prompt, shortcut=shortcuts.get(name)) for name, prompt in prompts.items()})

    def without_shortcut(self, candidate: Candidate, name: str) -> Candidate:
        return _changed(candidate.prompts, name, _tidied(replace(candidate.prompts[name], shortcut=None)))

    def variations(self, ranked: Sequence[Candidate], model: ScoreModel, missed: Sequence[Demo]) -> list[Candidate]:
        """The leader with one predictor changed, so that calls upstream of the change are replayed from the cache."""
        self._learn_from(ranked)
        leader = ranked[0].prompts
        return [
            _changed(leader, name, prompt)
            for name in leader
            for prompt in self._alternatives(name, ranked, model, missed)
        ]

    def missing_demos(self, candidate: Candidate) -> list[str]:
        """The predictors that lose the author's demos, or are left as they were though there are demos to give them."""
        pool = self._pool
        could_have = {name for name in pool.signatures if pool.worked[name] or pool.labelled[name]} - pool.has_own_demos
        prompts = candidate.prompts.items()
        return [
            name for name, prompt in prompts if prompt.drops_own_demos or (prompt == Prompt() and name in could_have)
        ]

    def with_demos(self, candidate: Candidate, name: str, ranked: Sequence[Candidate]) -> Candidate:
        """The candidate with the author's demos back at one predictor, or else with the best that were tried there."""
        prompt = candidate.prompts[name]
        if prompt.drops_own_demos:
            return _changed(candidate.prompts, name, replace(prompt, drops_own_demos=False))
        tried = (other.prompts[name].demos for other in ranked)
        return _changed(candidate.prompts, name, Prompt(next(filter(None, tried), ()) or self._first_draw(name)))

    def unused_rows(self, candidates: Sequence[Candidate]) -> list[Demo]:
        """The training rows that are in none of these prompts, those that bootstrapping never ran first."""
        prompts = [prompt for candidate in candidates for prompt in candidate.prompts.values()]
        if any(prompt.pooled for prompt in prompts):
            return []
        used, ran = {demo.row for prompt in prompts for demo in prompt.demos}, {row.row for row, _ in self._pool.runs}
        if any(prompt.instructions for prompt in prompts):
            used |= ran
        return sorted((row for row in self._pool.rows if row.row not in used), key=lambda row: row.row in ran)

    def _learn_from(self, candidates: Sequence[Candidate]) -> None:
        """From the runs that had demos. Without any, a model leans in quite other ways."""
        raced = (
            row for each in candidates if any(prompt.demos for prompt in each.prompts.values()) for row in each.rows
        )
        self._shares = label_shares(
            [*(run for _, run in self._pool.runs), *raced], self._pool.coverage.fields, self._pool.site_labels
        )

    def _alternatives(
        self, name: str, ranked: Sequence[Candidate], model: ScoreModel, missed: Sequence[Demo]
    ) -> Iterator[Prompt]:
        prompt = ranked[0].prompts[name]
        if pooled := self.pooled.get(name):
            yield from map(_tidied, self._pooled_alternatives(name, replace(prompt, pooled=pooled), ranked))
        if prompt.demos and not prompt.nearest:
            worth, shape = model.demo_effects(name), (prompt.worked, len(prompt.demos))
            yield replace(prompt, demos=self._draw(name, *shape, {d: TRUST * w for d, w in worth.items()}, missed))
            if not self._pool.labels_suffice(name):
                shape = self._widened(name, *FIRST_SHAPES[0][1])
            yield replace(prompt, demos=self._draw(name, *shape, {d: FULL_TRUST * w for d, w in worth.items()}))
            yield replace(prompt, demos=())
        elif not prompt.nearest:
            yield replace(prompt, demos=self._first_draw(name))
        if name in self._pool.has_own_demos:
            yield replace(prompt, drops_own_demos=not prompt.drops_own_demos)
        for wording in ({}, *self._wordings):
            yield replace(prompt, instructions=wording.get(name, ""))
        for runner_up in ranked[1 : 1 + RUNNERS_UP]:
            other = runner_up.prompts[name]
            yield _tidied(replace(prompt, demos=other.demos, nearest=other.nearest, pooled=pooled))

    def _pooled_alternatives(self, name: str, prompt: Prompt, ranked: Sequence[Candidate]) -> Iterator[Prompt]:
        pooled, pool = self.pooled[name], self._pool
        for shortcut in (None, *pooled.shortcuts):
            yield replace(prompt, shortcut=shortcut)
        # Every call pays for its nearest demos in full, so they are doubled only if the last doubling clearly helped.
        fewer = (other for other in ranked if 0 < other.prompts[name].nearest < prompt.nearest)
        more_help = any(shows_clear_gain(ranked[0].gaps_to(other)) for other in fewer)
        for count in (pooled.count // 2, pooled.count, 2 * pooled.count)[: 2 + more_help]:
            yield replace(prompt, demos=(), nearest=count)
        few = pool.coverage.choose(pool.worked[name] or pool.labelled[name], FEW)
        yield replace(prompt, demos=tuple(few), nearest=prompt.nearest or pooled.count)

    def _first_draw(self, name: str) -> tuple[Demo, ...]:
        labelled_shape, worked_shape = FIRST_SHAPES[0]
        shape = labelled_shape if self._pool.labels_suffice(name) else worked_shape
        return self._draw(name, *self._widened(name, *shape), {})

    def _widened(self, name: str, worked: int, total: int) -> tuple[int, int]:
        """Make room for every label. With many labels the small shapes stay small, in case long prompts overflow."""
        labels = self._pool.label_count(name)
        if labels <= total or (total <= FEW and labels > 3 * FEW):
            return worked, total
        return (worked if self._pool.labels_suffice(name) else labels), labels

    def _draw(
        self, name: str, worked: int, total: int, boost: Mapping[Demo, float], missed: Sequence[Demo] = ()
    ) -> tuple[Demo, ...]:
        pool = self._pool
        options = (*pool.worked[name], *pool.labelled[name])
        weights = {demo: math.exp(self._rng.gauss(boost.get(demo, 0), VARIETY)) for demo in options}
        choose = partial(pool.coverage.choose, weights=weights, like=missed, shares=self._shares)
        demos = choose(pool.worked[name], worked)
        if total > worked or not demos or pool.labels_suffice(name):
            rows = {demo.row for demo in demos}
            others = [demo for demo in pool.labelled[name] if demo.row not in rows]
            demos += choose(others, total - len(demos), given=demos)
        while len(demos) > 1 and Prompt(tuple(demos)).demos_size > LARGEST_PROMPT:
            demos.pop()
        self._rng.shuffle(demos)
        # Spread out, because a model also leans to whatever the last few demos show.
        return tuple(interleave(demos, lambda demo: pool.coverage.rows[demo.row].tags))


def _tidied(prompt: Prompt) -> Prompt:
    """Without a pool that it does not use, so that equal prompts compare equal."""
    return prompt if prompt.nearest or prompt.shortcut else replace(prompt, pooled=None)


def _changed(prompts: dict[str, Prompt], name: str, prompt: Prompt) -> Candidate:
    changed = {**prompts, name: prompt}
    return Candidate(describe(changed, name), changed)


def _named(prompts: dict[str, Prompt]) -> Candidate:
    return Candidate(describe(prompts), prompts)
