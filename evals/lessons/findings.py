"""What each lesson measures, and when its effect counts as seen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

from scipy.stats import t

from evals.lessons.simulated import is_bare_answer
from evals.lessons.study import Study, Tested
from kit.evaluation.rows import Row
from kit.evaluation.statistics import paired_interval
from programs.multihop import is_good_query

Measure = Callable[[Row], float]
Unit = Literal["share", "tokens", "demos"]


@dataclass(frozen=True)
class Finding:
    """`interval` is the 95% interval of `after - before`. A count of what happened has none."""

    lesson: str
    measure: str
    expected: Literal["up", "down", "unchanged"]
    before: float
    after: float
    interval: tuple[float, float] | None
    unit: Unit

    @property
    def verdict(self) -> Literal["seen", "unclear", "not seen", "opposite"]:
        change = self.after - self.before
        if self.expected == "unchanged":
            return "seen" if change == 0 else "not seen"
        low, high = self.interval or (change, change)
        if self.expected == "down":
            change, low, high = -change, -high, -low
        return "seen" if low > 0 else "opposite" if high < 0 else "unclear" if change > 0 else "not seen"

    def __str__(self) -> str:
        scale, sign = (100, "%") if self.unit == "share" else (1, "")
        text = f"{self.before * scale:,.0f}{sign} → {self.after * scale:,.0f}{sign}"
        if self.interval:
            text += f" ({self.interval[0] * scale:+,.0f} to {self.interval[1] * scale:+,.0f})"
        return f"{text}: {self.verdict}"


def findings(study: Study) -> Iterator[Finding]:
    bare, labelled = study.untuned.rows, study.labelled.rows
    lesson = "Labelled demos fix the format, not the query"
    yield _paired(lesson, "Answers in the right form", "up", _has_form, bare, labelled)
    yield _paired(lesson, "Runs whose searches find the answer", "unchanged", _found_answer, bare, labelled)

    lesson = "Checking steps refuses bad middle demos"
    by_answer, by_steps = study.by_final_answer.rows, study.by_steps.rows
    bad = _bad_query_demos(study.by_final_answer), _bad_query_demos(study.by_steps)
    yield Finding(lesson, "Bad query demos: final-answer metric → step metric", "down", *bad, None, "demos")
    yield _paired(lesson, "Score: final-answer metric → step metric", "up", _score, by_answer, by_steps)

    # These rows are not the same on both sides. Pairing them in their order adds no bias, as they are independent.
    val, test = study.winners()
    yield _paired("A search's winner looks better than it is", "Score: validation → test", "down", _score, val, test)

    lesson = "Demos are paid for on every call"
    yield _paired(lesson, "Input tokens a call: none → bootstrapped", "up", _input_a_call, bare, by_steps, "tokens")

    for name, result in ("A third hop", study.three_hops), ("BestOfN", study.best_of_three):
        lesson, dearer = f"{name} buys accuracy with tokens", result.rows
        yield _paired(lesson, "Score", "up", _score, labelled, dearer)
        yield _paired(lesson, "Tokens a question", "up", _tokens, labelled, dearer, "tokens")


def _paired(
    lesson: str,
    name: str,
    expected: Any,
    measure: Measure,
    old: Sequence[Row],
    new: Sequence[Row],
    unit: Unit = "share",
) -> Finding:
    before, after = [*map(measure, old)], [*map(measure, new)]
    interval = paired_interval(before, after) if unit == "share" else _t_interval(before, after)
    return Finding(lesson, name, expected, fmean(before), fmean(after), interval, unit)


def _t_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    changes = [new - old for old, new in zip(before, after, strict=True)]
    margin = float(t.ppf(0.975, len(changes) - 1)) * stdev(changes) / len(changes) ** 0.5
    return fmean(changes) - margin, fmean(changes) + margin


def _score(row: Row) -> float:
    return row.score


def _has_form(row: Row) -> float:
    return is_bare_answer(row.outputs.get("answer", ""))


def _found_answer(row: Row) -> float:
    return row.example.answer in row.outputs.get("context", "")


def _tokens(row: Row) -> float:
    return row.usage.total.tokens or 0


def _input_a_call(row: Row) -> float:
    return (row.usage.total.input_tokens or 0) / max(1, row.usage.total.calls)


def _bad_query_demos(result: Tested) -> int:
    demos = [demo for predictor in result.program.predictors() for demo in predictor.demos if "name" in demo]
    return sum(not is_good_query(demo["question"], demo["name"]) for demo in demos)
