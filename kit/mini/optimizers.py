"""Mini DSPy, 3 of 3: an optimizer returns a copy of a program whose predictors have demos.

The random draws are seeded as DSPy seeds them, so that both pick the same demos.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from kit.mini.modules import Example, Module, Trace, context
from kit.mini.signatures import ParseError, Values

Metric = Callable[..., float]  # (example, prediction, trace=None); the trace comes only while bootstrapping.


def evaluate(program: Module, metric: Metric, examples: Sequence[Example]) -> float:
    """The mean score. A reply that cannot be parsed scores 0; any other error is not the program's score."""

    def score(example: Example) -> float:
        try:
            return metric(example, program(**example.inputs()))
        except ParseError:
            return 0

    return fmean(map(score, examples))


@dataclass
class LabeledFewShot:
    """Rows of the data as demos. It costs no call, and teaches only the steps whose outputs are labelled."""

    k: int = 16

    def compile[Program: Module](self, student: Program, *, trainset: Sequence[Example]) -> Program:
        student, rng = student.reset_copy(), random.Random(0)
        for _, predictor in student.named_predictors():
            predictor.demos = rng.sample(trainset, min(self.k, len(trainset)))
        return student


@dataclass
class BootstrapFewShot:
    """Runs a teacher on the rows. When a run passes the metric, each of its steps becomes a demo for that step."""

    metric: Metric
    max_bootstrapped_demos: int = 4
    max_labeled_demos: int = 16

    def compile[Program: Module](self, student: Program, *, trainset: Sequence[Example]) -> Program:
        teacher = LabeledFewShot(self.max_labeled_demos).compile(student, trainset=trainset)
        found: dict[str, list[Values]] = defaultdict(list)
        passed, unused = 0, []
        for example in trainset:
            if passed < self.max_bootstrapped_demos and (trace := self._passing_trace(teacher, example)):
                passed += 1
                _collect(teacher, trace, found)
            else:
                unused.append(example)

        random.Random(0).shuffle(unused)
        student, rng = student.reset_copy(), random.Random(0)
        for name, predictor in student.named_predictors():
            room = max(0, self.max_labeled_demos - len(found[name]))
            predictor.demos = [*found[name], *rng.sample(unused, min(room, len(unused)))]
        return student

    def _passing_trace(self, teacher: Module, example: Example) -> Trace:
        """The steps of the teacher's run, or none if it fails."""
        trace: Trace = []
        shown = [(predictor, predictor.demos) for _, predictor in teacher.named_predictors()]
        # With the row's own label in its prompt, the teacher would copy it, and a bad run would pass.
        for predictor, demos in shown:
            predictor.demos = [demo for demo in demos if demo != example]
        try:
            with context(trace=trace):
                prediction = teacher(**example.inputs())
        except ParseError:
            return []
        finally:
            for predictor, demos in shown:
                predictor.demos = demos
        return trace if self.metric(example, prediction, trace) else []


def _collect(teacher: Module, trace: Trace, found: dict[str, list[Values]]) -> None:
    for name, predictor in teacher.named_predictors():
        steps = [Example(inputs | outputs) for caller, inputs, outputs in trace if caller is predictor]
        if len(steps) > 1:  # A predictor in a loop gives one demo a run: its last call, half of the time.
            rng = random.Random(f"{name}:{len(found[name])}")
            steps = [rng.choice(steps[:-1]) if rng.random() < 0.5 else steps[-1]]
        found[name] += steps


@dataclass
class RandomSearch:
    """Bootstraps from many orders of the rows, and keeps the candidate that does best on the validation rows.

    The best of many noisy scores is partly luck, so the winner must be scored again on rows that did not choose it.
    """

    metric: Metric
    num_candidate_programs: int = 16
    max_bootstrapped_demos: int = 4
    max_labeled_demos: int = 16
    scores: list[float] = field(default_factory=list, init=False)

    def compile[Program: Module](
        self, student: Program, *, trainset: Sequence[Example], valset: Sequence[Example]
    ) -> Program:
        candidates = list(self._candidates(student, trainset))
        self.scores = [evaluate(candidate, self.metric, valset) for candidate in candidates]
        return candidates[self.scores.index(max(self.scores))]

    def _candidates[Program: Module](self, student: Program, trainset: Sequence[Example]) -> Iterator[Program]:
        def bootstrapped(rows: Sequence[Example], size: int) -> Program:
            return BootstrapFewShot(self.metric, size, self.max_labeled_demos).compile(student, trainset=rows)

        yield student.reset_copy()
        yield LabeledFewShot(self.max_labeled_demos).compile(student, trainset=trainset)
        yield bootstrapped(trainset, self.max_bootstrapped_demos)
        for seed in range(self.num_candidate_programs):
            rows = list(trainset)
            random.Random(seed).shuffle(rows)
            yield bootstrapped(rows, random.Random(seed).randint(1, self.max_bootstrapped_demos))
