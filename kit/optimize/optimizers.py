"""The optimizers that `kit.compile` knows by name, and one way to run any optimizer."""

import copy
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dspy

from kit.errors import KitError, MissingExtra
from kit.evaluation.metric import PASS_MARK, Metric, for_optimizer
from kit.evaluation.runner import Checks, task_lm
from kit.optimize.feedback import NodeGEPA
from kit.optimize.finetune import Finetune
from kit.optimize.race import Race
from kit.optimize.splits import Splits

# By class name, as some are missing from DSPy's root or from one of its releases.
_REFUSED = {
    "Ensemble": "joins several programs and tunes none. Put the vote in a node of the graph, and compile that.",
    "KNNFewShot": "chooses its demos during each call, so they cannot be saved. Use race, which covers every label.",
    "GRPO": "needs a server for reinforcement learning. Use finetune, which trains on labels and passing runs.",
    "AvatarOptimizer": "tunes only DSPy's Avatar module. Use gepa or race to write an agent's instructions.",
}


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
        return _adapted(optimizer)
    name = optimizer.lower().replace("_", "-")
    if name not in _BUILDERS:
        raise KitError(f"There is no optimizer named {optimizer!r}. Choose from: {', '.join(_BUILDERS)}.")
    if name == "mipro" and importlib.util.find_spec("optuna") is None:
        raise MissingExtra("mipro")
    if name == "gepa" and importlib.util.find_spec("gepa") is None:
        raise KitError("The package gepa has no release for Python 3.15. Use Python 3.14, or race, mipro or simba.")
    if settings.reflection_lm and name in ("labeled", "bootstrap", "random-search", "finetune"):
        raise KitError(f"{name} does not write instructions. Use race, mipro, gepa or simba with a reflection model.")
    if settings.teacher_lm and name in ("labeled", "gepa"):
        raise KitError(f"{name} bootstraps no demos, so it has no use for a teacher model. Use race.")
    if name in ("mipro", "gepa", "simba") and not (settings.reflection_lm or task_lm()):
        raise KitError(f"{name} needs a model to write instructions. Give `reflection_lm`, or --reflection-lm.")
    return _BUILDERS[name](settings)


def _adapted(optimizer: Any) -> Any:
    _check_usable(optimizer)
    if isinstance(optimizer, dspy.BootstrapFinetune):
        return Finetune.like(optimizer)
    if isinstance(optimizer, dspy.BetterTogether):
        optimizer = copy.copy(optimizer)
        optimizer.optimizers = {key: _adapted(step) for key, step in optimizer.optimizers.items()}
        if optimizer.optimizers.keys() != {"p", "w"} and type(optimizer).compile is dspy.BetterTogether.compile:
            raise KitError("BetterTogether runs p, w and p again. Name its prompt optimizer `p` and its trainer `w`.")
    return optimizer


def trainers(optimizer: Any) -> list[Finetune]:
    steps = optimizer.optimizers.values() if isinstance(optimizer, dspy.BetterTogether) else [optimizer]
    return [step for step in steps if isinstance(step, Finetune)]


def _check_usable(optimizer: Any) -> None:
    """Refuse, before any model call, an optimizer that would fail on the way or make what cannot be saved."""
    name = type(optimizer).__name__
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("dspy.") and kind.__name__ in _REFUSED:
            raise KitError(f"{name} {_REFUSED[kind.__name__]}")
    if isinstance(optimizer, dspy.MIPROv2 | dspy.BootstrapFewShotWithOptuna) and not importlib.util.find_spec("optuna"):
        raise MissingExtra("mipro")
    if isinstance(optimizer, dspy.MIPROv2) and type(optimizer).compile is dspy.MIPROv2.compile and not optimizer.auto:
        raise KitError('MIPROv2 with auto=None needs `num_trials`. Give it auto="light", "medium" or "heavy".')
    try:
        inspect.signature(optimizer.compile).bind(None, **_options(optimizer, Splits([], [], [])))
    except TypeError as error:
        mend = "It must take `compile(student, *, trainset)`, and may take `valset`."
        raise KitError(f"{name}.compile cannot be called with a program and its rows ({error}). {mend}") from None


def uses_val(optimizer: Any) -> bool:
    return "valset" in inspect.signature(optimizer.compile).parameters


def run(optimizer: Any, student: dspy.Module, splits: Splits) -> Any:
    if isinstance(optimizer, dspy.SIMBA) and optimizer.bsize > len(splits.train):  # SIMBA would refuse it.
        optimizer = copy.copy(optimizer)
        optimizer.bsize = len(splits.train)
    if isinstance(optimizer, dspy.InferRules):  # It edits signatures in place, and these may be the graph's own.
        for predictor in student.predictors():
            predictor.signature = predictor.signature.with_instructions(predictor.signature.instructions)
    lm = dspy.settings.lm or getattr(optimizer, "prompt_model", None)
    # A crashed row is a failure like any other; DSPy would give up at the tenth.
    with dspy.context(max_errors=10**9, lm=lm):
        if isinstance(optimizer, dspy.BetterTogether):
            return _run_together(optimizer, student, splits)
        return optimizer.compile(student, **_options(optimizer, splits))


def _run_together(optimizer: dspy.BetterTogether, student: Any, splits: Splits) -> Any:
    """It wants a model on every predictor, but only one that it trained belongs in the program."""
    before = {name: stand_in.lm for name, stand_in in student.stand_ins.items()}
    models = next(iter(trainers(optimizer)), Finetune()).models_of(student)
    for name, stand_in in student.stand_ins.items():
        stand_in.lm = models[name]
    tuned = optimizer.compile(student, **_options(optimizer, splits))
    if tuned.flag_compilation_error_occurred:
        raise KitError("A step of BetterTogether failed, with the error that it logged above. Mend that step.")
    for name, stand_in in tuned.stand_ins.items():
        if not stand_in.lm or stand_in.lm.model == models[name].model:
            stand_in.lm = before[name]
    return tuned


def _options(optimizer: Any, splits: Splits) -> dict[str, Any]:
    options: dict[str, Any] = {"trainset": list(splits.train)}
    if uses_val(optimizer):
        options["valset"] = list(splits.val)
    if isinstance(optimizer, dspy.BetterTogether):
        options["seed"] = 0  # Or it would shuffle otherwise each time, and could not resume.
    if "eval_kwargs" in inspect.signature(optimizer.compile).parameters:
        options["eval_kwargs"] = {}
    if isinstance(optimizer, dspy.BootstrapFewShotWithOptuna):
        options["max_demos"] = optimizer.max_num_samples
    return options


def planned_rows(optimizer: Any, splits: Splits, student: dspy.Module) -> int | None:
    """Roughly how many rows the search will run, where that can be known."""
    train, val, predictors = len(splits.train), len(splits.val), len(student.predictors())
    match optimizer:
        case Race():
            return optimizer.planned_rows(train, val, student)
        case dspy.LabeledFewShot():
            return 0
        case dspy.InferRules():
            return min(train, 3 * optimizer.max_bootstrapped_demos) + optimizer.num_candidates * val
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


def _finetune(s: Settings) -> Finetune:
    return Finetune.like(Finetune(s.metric, teacher_lm=s.teacher_lm, threshold=s.threshold, num_threads=s.workers))


def _gepa(s: Settings) -> dspy.GEPA:
    return NodeGEPA(
        s.stock_metric,
        s.checks,
        auto="light",
        reflection_lm=s.reflection_lm or task_lm(),
        num_threads=s.workers,
        seed=s.seed,
    )


_BUILDERS: dict[str, Callable[[Settings], Any]] = {
    "race": _race,
    "labeled": lambda s: dspy.LabeledFewShot(),
    "bootstrap": lambda s: dspy.BootstrapFewShot(**s.bootstrapping),
    "random-search": lambda s: dspy.BootstrapFewShotWithRandomSearch(**s.bootstrapping, num_threads=s.workers),
    "mipro": lambda s: dspy.MIPROv2(
        **s.bootstrapping,
        prompt_model=s.reflection_lm or task_lm(),
        task_model=task_lm() or s.reflection_lm,
        num_threads=s.workers,
        seed=s.seed,
    ),
    "gepa": _gepa,
    "finetune": _finetune,
    "simba": lambda s: dspy.SIMBA(**s.bootstrapping, prompt_model=s.reflection_lm or task_lm(), num_threads=s.workers),
}
