"""The optimizers that `kit.compile` knows by name, and one way to run any optimizer."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dspy

from kit.errors import KitError, MissingExtra
from kit.evaluation.metric import PASS_MARK, Metric, for_optimizer
from kit.evaluation.runner import Checks
from kit.optimize.feedback import with_node_feedback
from kit.optimize.gepa_policy import RacingGEPA
from kit.optimize.race import Race
from kit.optimize.splits import Splits


@dataclass
class Settings:
    metric: Metric
    workers: int
    threshold: float | None
    seed: int
    teacher_lm: dspy.BaseLM | None
    reflection_lm: dspy.BaseLM | None
    checks: Checks | None

    @property
    def stock_metric(self) -> Callable[..., Any]:
        return for_optimizer(self.metric, self.threshold or PASS_MARK)

    @property
    def bootstrapping(self) -> dict[str, Any]:
        return {"metric": self.stock_metric, "teacher_settings": {"lm": self.teacher_lm} if self.teacher_lm else {}}


def build(optimizer: Any, settings: Settings) -> Any:
    if not isinstance(optimizer, str):
        if isinstance(optimizer, type) or not callable(getattr(optimizer, "compile", None)):
            raise KitError(f"`optimizer` must be an instance of a DSPy optimizer or one of: {', '.join(_BUILDERS)}.")
        if settings.teacher_lm or settings.reflection_lm:
            raise KitError("With an optimizer of your own, give the teacher or reflection model to it instead.")
        return optimizer
    name = optimizer.lower().replace("_", "-")
    if name not in _BUILDERS:
        raise KitError(f"There is no optimizer named {optimizer!r}. Choose from: {', '.join(_BUILDERS)}.")
    if name == "mipro" and importlib.util.find_spec("optuna") is None:
        raise MissingExtra("mipro")
    if settings.reflection_lm and name in ("labeled", "bootstrap", "random-search"):
        raise KitError(f"{name} does not write instructions. Use race, mipro, gepa or simba with a reflection model.")
    if settings.teacher_lm and name in ("labeled", "gepa"):
        raise KitError(f"{name} bootstraps no demos, so it has no use for a teacher model. Use race.")
    return _BUILDERS[name](settings)


def uses_val(optimizer: Any) -> bool:
    return "valset" in inspect.signature(optimizer.compile).parameters


def run(optimizer: Any, student: dspy.Module, splits: Splits) -> Any:
    options: dict[str, Any] = {"trainset": list(splits.train)}
    if uses_val(optimizer):
        options["valset"] = list(splits.val)
    if "eval_kwargs" in inspect.signature(optimizer.compile).parameters:
        options["eval_kwargs"] = {}
    # A crashed row is a failure like any other; DSPy would give up at the tenth.
    with dspy.context(max_errors=10**9):
        return optimizer.compile(student, **options)


def planned_rows(optimizer: Any, splits: Splits, predictors: int) -> int | None:
    """Roughly how many rows the search will run, where that can be known."""
    train, val = len(splits.train), len(splits.val)
    match optimizer:
        case Race():
            return optimizer.planned_rows(train, val)
        case dspy.LabeledFewShot():
            return 0
        case dspy.BootstrapFewShot():
            return min(train, 3 * optimizer.max_bootstrapped_demos) * optimizer.max_rounds
        case dspy.BootstrapFewShotWithRandomSearch():
            return (optimizer.num_candidate_sets + 3) * (val + min(train, 2 * optimizer.max_num_samples))
        case dspy.MIPROv2() if optimizer.auto == "light":
            return 10 * predictors * min(val, 35) + (2 * predictors + 1) * min(val, 100) + 4 * min(train, 8)
        case dspy.GEPA() if optimizer.auto in ("light", None):
            full = (optimizer.max_full_evals or 0) * (train + val)
            return optimizer.max_metric_calls or full or optimizer.auto_budget(predictors, 6, val)
        case dspy.SIMBA():
            sampled = optimizer.max_steps * optimizer.bsize * (2 * optimizer.num_candidates + 1)
            return sampled + (optimizer.num_candidates + 1) * train
    return None


def _race(s: Settings) -> Race:
    models = {"teacher_lm": s.teacher_lm, "reflection_lm": s.reflection_lm}
    return Race(s.metric, seed=s.seed, workers=s.workers, threshold=s.threshold, **models)


def _gepa(s: Settings) -> dspy.GEPA:
    return RacingGEPA(
        with_node_feedback(s.stock_metric, s.checks),
        auto="light",
        reflection_lm=s.reflection_lm or dspy.settings.lm,
        num_threads=s.workers,
        seed=s.seed,
    )


class _SIMBA(dspy.SIMBA):
    bsize: int

    def compile(self, student: dspy.Module, *, trainset: list[dspy.Example], seed: int = 0) -> dspy.Module:
        self.bsize = min(self.bsize, len(trainset))  # SIMBA refuses a batch larger than train.
        return super().compile(student, trainset=trainset, seed=seed)


_BUILDERS: dict[str, Callable[[Settings], Any]] = {
    "race": _race,
    "labeled": lambda s: dspy.LabeledFewShot(),
    "bootstrap": lambda s: dspy.BootstrapFewShot(**s.bootstrapping),
    "random-search": lambda s: dspy.BootstrapFewShotWithRandomSearch(**s.bootstrapping, num_threads=s.workers),
    "mipro": lambda s: dspy.MIPROv2(
        **s.bootstrapping, prompt_model=s.reflection_lm, num_threads=s.workers, seed=s.seed
    ),
    "gepa": _gepa,
    "simba": lambda s: _SIMBA(**s.bootstrapping, prompt_model=s.reflection_lm, num_threads=s.workers),
}
