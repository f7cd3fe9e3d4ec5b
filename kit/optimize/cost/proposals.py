"""Race's proposals, with a model for each call site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import dspy

from kit.bridge.tuning import ModelChoice
from kit.evaluation.runner import task_lm
from kit.optimize.race.candidates import Candidate, Prompt, describe
from kit.optimize.race.coverage import Demo
from kit.optimize.race.proposals import FEW, Proposer
from kit.optimize.race.score_model import ScoreModel

type Prompts = Mapping[str, Prompt]


class ModelProposer(Proposer):
    """A prompt with no model keeps the call site's own."""

    def __init__(self, base: Proposer, models: Sequence[dspy.BaseLM]) -> None:
        vars(self).update(vars(base))
        self.models: list[dspy.BaseLM | None] = [None, *models]

    def first_candidates(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """Each model gets the first demos everywhere, and the later prompts go to the model that did best with them."""
        entrants = super().first_candidates(candidates)
        yield next(entrants)
        self.leave_out_own_model(candidates[0])
        first = next(entrants).prompts
        tried = [on_model(first, lm) for lm in self.models]
        yield from tried
        best = max(zip(tried, self.models, strict=True), key=lambda pair: pair[0].score if pair[0].rows else -1)[1]
        if best is not None:
            yield on_model(self._uncompiled, best)
        yield from (on_model(entrant.prompts, best) for entrant in entrants)

    def leave_out_own_model(self, uncompiled: Candidate) -> None:
        """One of the models may be the very one that the graph calls everywhere."""
        used, default = {name for row in uncompiled.rows for name in row.usage.by_model}, task_lm()

        def is_own(lm: dspy.BaseLM) -> bool:
            is_default = default is not None and default.model == lm.model
            return used == {lm.model} and is_default and ModelChoice.of(default) == ModelChoice.of(lm)

        self.models = [lm for lm in self.models if lm is None or not is_own(lm)]

    def _alternatives(
        self, name: str, ranked: Sequence[Candidate], model: ScoreModel, missed: Sequence[Demo]
    ) -> Iterator[Prompt]:
        yield from super()._alternatives(name, ranked, model, missed)
        yield from (replace(ranked[0].prompts[name], model=lm) for lm in self.models)

    def shapes(self) -> tuple[list[Prompts], list[Prompts]]:
        """For a search by cost: the kinds of prompt that each model starts with, "no change" first, and other kinds."""
        unchanged, *drawn = (each.prompts for each in super().first_candidates([]))
        own = self._pool.has_own_demos
        usual = next(each for each in drawn if not any(prompt.pooled for prompt in each.values()))
        few = {name: Prompt(self._few(name), drops_own_demos=name in own) for name in usual}
        bare = {name: Prompt(drops_own_demos=name in own) for name in usual}
        reworded = [each for each in drawn if any(prompt.instructions for prompt in each.values())]
        return [unchanged, usual, *drawn[: bool(self.pooled)]], [bare, few, *reworded]

    def with_shortcuts(self, name: str, prompt: Prompt) -> list[Prompt]:
        """The prompt itself, and behind each shortcut that this call site could have."""
        pooled = self.pooled.get(name)
        return [
            prompt,
            *(replace(prompt, pooled=pooled, shortcut=each) for each in (pooled.shortcuts if pooled else ())),
        ]

    def sample(self, candidates: Sequence[Candidate], most: int) -> list[Candidate]:
        return self._rng.sample(candidates, most) if len(candidates) > most else list(candidates)

    def _few(self, name: str) -> tuple[Demo, ...]:
        worked = 0 if self._pool.labels_suffice(name) else FEW - 1
        return self._draw(name, *self._widened(name, worked, FEW - 1), {})


def on_model(prompts: Prompts, lm: dspy.BaseLM | None) -> Candidate:
    return named({name: replace(prompt, model=lm) for name, prompt in prompts.items()})


def named(prompts: dict[str, Prompt]) -> Candidate:
    return Candidate(describe(prompts), prompts)
