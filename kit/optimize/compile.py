"""Compiling a graph: find its predictors, search for better prompts, and test before and after."""

import functools
import random
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import dspy

from kit import progress, tracking
from kit.bridge.discovery import THREAD_MEND, nothing_found
from kit.bridge.program import GraphProgram, as_program
from kit.errors import KitError, halts_as_errors
from kit.evaluation.comparison import compare
from kit.evaluation.evaluate import Interrupted, check_counts, check_fields, evaluate
from kit.evaluation.graders import check_labels
from kit.evaluation.logbook import repeatable
from kit.evaluation.metric import Metric
from kit.evaluation.report import Report
from kit.evaluation.rows import data_hash
from kit.evaluation.runner import Checks
from kit.models.budget import Budget
from kit.models.factory import suggested_workers
from kit.models.meter import meter
from kit.models.retries import ModelUnavailable
from kit.models.usage import Usage
from kit.optimize import optimizers
from kit.optimize.estimate import CostEstimate
from kit.optimize.logbook import log_compile
from kit.optimize.result import CompileResult, predictor_lines
from kit.optimize.search import Search
from kit.optimize.splits import Splits, separate
from kit.runtime.loop import on_this_loop

PROBE_BATCH = 4
MAX_PROBE_ROWS = 32


def compile(
    graph: Any,
    metric: Metric,
    *,
    train: Iterable[dspy.Example],
    val: Iterable[dspy.Example] | None = None,
    test: Iterable[dspy.Example] | None = None,
    optimizer: Any = "race",
    workers: int | None = None,
    budget: Budget | None = None,
    on_interrupt: Callable[[Any], Any] | None = None,
    teacher_lm: dspy.BaseLM | None = None,
    reflection_lm: dspy.BaseLM | None = None,
    threshold: float | None = None,
    checks: Checks | None = None,
    seed: int = 0,
    name: str = "compile",
    on_estimate: Callable[[CostEstimate], Any] = lambda estimate: progress.say(str(estimate)),
    **options: Any,
) -> CompileResult:
    """Tune the graph's prompts on `train` and `val`, and measure the gain on `test`. The graph is not changed.

    A run becomes a demo when it scores at least `threshold`: by default 0.8, or for Race near the best score seen.
    `on_estimate` is called before the search, and may raise to call it off. `options` are those of `GraphProgram`.
    """
    check_counts(workers=workers)
    if threshold is not None and not 0 < threshold <= 1:
        raise KitError(f"`threshold` must be above 0 and at most 1, like the metric's scores, not {threshold}.")
    workers = workers or suggested_workers(dspy.settings.lm)
    search = Search(optimizer, optimizers.Settings(metric, workers, threshold, seed, teacher_lm, reflection_lm, checks))
    splits = separate(train, val, test, cut_val=test is None or optimizers.uses_val(search.optimizer), seed=seed)
    for rows in splits:
        check_labels(metric, rows)
    student = as_program(graph, on_interrupt=on_interrupt, **options).reopened()
    check_fields(metric, student)
    params = repeatable(student, metric) | {"optimizer": type(search.optimizer).__name__.strip("_"), "seed": seed}
    params |= {f"{split}_hash": data_hash(rows) for split, rows in splits._asdict().items()}
    params |= {f"{split}_rows": len(rows) for split, rows in splits._asdict().items()}
    score = functools.partial(_score, metric=metric, workers=workers, checks=checks)

    with tracking.run(name, params) as run, halts_as_errors(), meter() as spent:
        with budget or nullcontext():
            estimate = _discover(student, splits, search, workers)
            on_estimate(estimate)
            before = score(student, splits.test, name=f"{name}: before") if splits.test else None
            tuned = search.run(student, splits, before.per_row if before and before.rows else estimate.per_row)
            predictors = predictor_lines(student, tuned)
            after = before
            if before and any(line.changed for line in predictors):
                after = score(tuned, splits.test, name=f"{name}: after")
            if not splits.test and search.selection_score is None:
                search.selection_score = score(tuned, splits.val, name=f"{name}: val").score
        result = CompileResult(
            program=tuned,
            predictors=predictor_lines(student, tuned),
            before=before,
            after=after,
            comparison=compare(before, after) if before and after and before.complete and after.complete else None,
            selection_score=search.selection_score,
            usage=spent.usage,
            estimate=estimate,
            stopped=search.stopped or (str(after.stopped) if after and after.stopped else None),
            notes=[*search.notes, *_blind_spots(tuned, spent.usage)],
            run_id=run.id,
        )
        log_compile(run, name, result, search.optimizer)
    return result


async def acompile(graph: Any, metric: Metric, **options: Any) -> CompileResult:
    """`compile` for async code. It leaves the running loop free, and runs async nodes and metrics on it."""
    return await on_this_loop(lambda: compile(graph, metric, **options))


def _discover(student: GraphProgram, splits: Splits, search: Search, workers: int) -> CostEstimate:
    """Run training rows until every node has been seen, or enough rows have missed the rest."""
    rows = random.Random(0).sample(splits.train, len(splits.train))
    nodes, catalog = set(student.saved().nodes), student.binding.catalog
    errors: list[Exception] = []
    probed = 0
    with meter() as probe:
        while probed < min(len(rows), MAX_PROBE_ROWS * (1 if catalog.slots else 8)):
            batch = rows[probed : probed + PROBE_BATCH]
            errors += student.explore(batch, workers)
            probed += len(batch)
            if catalog.slots and nodes <= catalog.visited:
                break
    if not catalog.slots:
        raise nothing_found(probed, errors, catalog.escaped)
    search_rows = optimizers.planned_rows(search.optimizer, splits, len(catalog.slots))
    return CostEstimate.of(probe.usage, probed, search_rows, len(splits.test))


def _score(program: GraphProgram, rows: list[dspy.Example], *, metric: Metric, **options: Any) -> Report:
    """An evaluation that only a budget may leave unfinished: after an outage or Ctrl-C there is no going on."""
    report = evaluate(program, metric, rows, **options)
    if isinstance(report.stopped, Interrupted):
        raise KeyboardInterrupt
    if not report.complete and isinstance(report.stopped, ModelUnavailable):
        raise report.stopped
    return report


def _blind_spots(program: GraphProgram, usage: Usage) -> list[str]:
    catalog = program.binding.catalog
    notes = [
        f"The predictor {fields} ran in a raw thread and was not tuned. {THREAD_MEND}"
        for fields in sorted(catalog.escaped)
    ]
    if unseen := [node for node in program.saved().nodes if node not in catalog.visited and "__" not in node]:
        notes.append(f"No row reached {', '.join(unseen)}; any predictor there keeps its own prompt.")
    tunable = {"", *(slot.node for slot in (*catalog.slots, *catalog.late))}
    if direct := sorted(usage.by_node.keys() - tunable):
        notes.append(f"The model calls of {', '.join(direct)} go through no DSPy predictor, so they were not tuned.")
    return notes
