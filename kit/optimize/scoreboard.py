"""The best candidate so far of an optimizer that keeps none when it is cut short."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kit import context
from kit.bridge.outcome import outcome_of
from kit.bridge.tuning import Tuning
from kit.evaluation import wording
from kit.evaluation.metric import PASS_MARK, Metric, default_judge, grade, worth_learning
from kit.evaluation.program import GraphProgram
from kit.evaluation.rows import inputs_of
from kit.evaluation.runner import grading
from kit.evaluation.statistics import mean_interval
from kit.optimize.race.candidates import describe
from kit.values import digest


@dataclass
class Scoreboard:
    """Sees the optimizer's scores through its metric."""

    metric: Metric
    threshold: float = PASS_MARK
    judge: Any = field(default_factory=default_judge)
    bootstrapped: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    _scores: dict[Any, tuple[GraphProgram, dict[str, float]]] = field(default_factory=dict)

    def watched(
        self, example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None
    ) -> Any:
        outcome = outcome_of(prediction)
        given = (example, prediction, trace, pred_name, pred_trace)
        result = grading(lambda: grade(self.metric, *given), outcome, self.judge)
        name = "bootstrapping"
        if trace is not None and pred_name is None:
            self.bootstrapped += worth_learning(result, self.threshold)
            self.failures[result.feedback or "The metric gave a score below the pass mark."] += 1
        elif pred_name is None:
            program = outcome.program
            key = tuple((p.signature.instructions, *map(id, p.demos)) for p in program.predictors())
            if key not in self._scores:
                self._scores.setdefault(key, (program.deepcopy(), {}))
            self._scores[key][1][digest(inputs_of(example))] = result.score
            name = f"#{list(self._scores).index(key) + 1} {_describe(program)}"
        if pred_name is None and outcome.trace_id and (run := context.current().tracking_run):
            scores = {"score": result.score, "passed": worth_learning(result, PASS_MARK), **result.parts}
            run.assess(outcome.trace_id, scores | {"candidate": name}, result.feedback, dict(example.labels().items()))
        return result

    def best(self, fallback: GraphProgram) -> GraphProgram:
        """The candidate whose score has the highest lower bound, so that a few lucky rows do not win."""
        ranked = [(mean_interval(scores.values())[0], program) for program, scores in self._scores.values() if scores]
        return max(ranked, key=lambda pair: pair[0], default=(0, fallback))[1]


def _describe(program: GraphProgram) -> str:
    def in_words(tuning: Tuning) -> str:
        parts = [tuning.demos and wording.count(len(tuning.demos), "demo"), tuning.instructions and "new instructions"]
        return " + ".join(part for part in parts if part) or "no change"

    return describe({name: in_words(tuning) for name, tuning in program.binding().tunings.items()})
