"""The programs that the lessons compare, each compiled and scored once on the real frameworks."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import dspy

import kit
from evals.command import quietly
from evals.encyclopedia import generate
from evals.multihop import exact_match, metric
from graphs.multihop import build
from kit import progress
from kit.evaluation.rows import Row
from programs.search import Search

ENCYCLOPEDIA = generate(companies=204, seed=1)
ROWS = kit.examples(ENCYCLOPEDIA.questions, inputs="question")
TRAIN, VAL, TEST = ROWS[:36], ROWS[36:108], ROWS[108:]
DEMOS = 4
SEARCH_ROWS = 6  # The fewer rows choose a winner, the more of its score is luck.
_SIZES = {"max_bootstrapped_demos": DEMOS, "max_labeled_demos": DEMOS}


find = Search(lambda: ENCYCLOPEDIA.passages)


class Tested(NamedTuple):
    program: kit.GraphProgram
    rows: list[Row]


@dataclass(frozen=True)
class Study:
    """Each of the `searches` has validation rows and test rows of its own, `SEARCH_ROWS` of each."""

    rows: int = len(TEST)
    searches: int = len(VAL) // SEARCH_ROWS
    candidates: int = 8

    def __post_init__(self) -> None:
        for name, least, most in ("rows", 6, len(TEST)), ("searches", 1, Study.searches), ("candidates", 3, 100):
            if not least <= getattr(self, name) <= most:
                raise kit.KitError(f"--{name} must be from {least} to {most}, not {getattr(self, name)}.")

    @cached_property
    def untuned(self) -> Tested:
        return self._test("no demos", kit.GraphProgram(build(find)))

    @cached_property
    def labelled(self) -> Tested:
        return self._test("labelled demos", _compile(dspy.LabeledFewShot(DEMOS)))

    @cached_property
    def by_final_answer(self) -> Tested:
        return self._test("a final-answer metric", _compile(dspy.BootstrapFewShot(exact_match, **_SIZES)))

    @cached_property
    def by_steps(self) -> Tested:
        return self._test("a step-checking metric", _compile(dspy.BootstrapFewShot(metric, **_SIZES)))

    @cached_property
    def three_hops(self) -> Tested:
        return self._test("three hops", _compile(dspy.LabeledFewShot(DEMOS), hops=3))

    @cached_property
    def best_of_three(self) -> Tested:
        return self._test("the best of three queries", _compile(dspy.LabeledFewShot(DEMOS), best_of=3))

    def winners(self) -> tuple[list[Row], list[Row]]:
        """Each search's winner on the rows that chose it, and on fresh ones."""
        chosen_on, fresh = [], []
        for number in range(self.searches):
            progress.say(f"Random search {number + 1} of {self.searches}")
            part = slice(number * SEARCH_ROWS, (number + 1) * SEARCH_ROWS)
            train = random.Random(number).sample(TRAIN, len(TRAIN)) if number else TRAIN
            with quietly():  # DSPy adds three candidates: no demos, labelled ones, and a bootstrap in the given order.
                search = dspy.BootstrapFewShotWithRandomSearch(
                    exact_match, **_SIZES, num_candidate_programs=self.candidates - 3, num_threads=1
                )
            winner = _compile(search, train, VAL[part])
            chosen_on += _scored(winner, VAL[part])
            fresh += _scored(winner, TEST[part])
        return chosen_on, fresh

    def _test(self, name: str, program: kit.GraphProgram) -> Tested:
        progress.say(f"Testing {name}")
        return Tested(program, _scored(program, TEST[: self.rows]))


def _compile(optimizer: Any, train: Any = TRAIN, val: Any = None, **shape: Any) -> kit.GraphProgram:
    # The lessons score the programs themselves. One test row spares `compile` scoring them on part of `train`.
    with quietly():
        graph = build(find, **shape)
        return kit.compile(graph, exact_match, train=train, val=val, test=TEST[:1], optimizer=optimizer).program


def _scored(program: kit.GraphProgram, examples: list[dspy.Example]) -> list[Row]:
    report = kit.evaluate(program, exact_match, examples)
    if report.stopped:
        raise report.stopped
    # A reply that cannot be read is a wrong answer. Any other error would pass for an effect.
    if faults := [cause for cause in report.causes if not cause.startswith(dspy.AdapterParseError.__name__)]:
        raise kit.KitError(f"Some rows failed for a reason that is not the lesson's. Mend this first: {faults[0]}")
    return report.rows
