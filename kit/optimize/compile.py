"""Compiling a graph: find its predictors, search for better prompts, and test before and after."""

import functools
import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import dspy

from kit import context, progress, tracking
from kit.bridge.graph_builder import Space
from kit.bridge.program import tuning_of
from kit.bridge.tuning import ModelChoice
from kit.errors import KitError, halts_as_errors
from kit.evaluation.comparison import compare
from kit.evaluation.discovery import escapes, explore, nothing_found
from kit.evaluation.evaluate import Interrupted, check_counts, check_fields, evaluate
from kit.evaluation.graders import check_labels
from kit.evaluation.groups import Names
from kit.evaluation.log_evaluation import repeatable
from kit.evaluation.metric import Metric, metric_name
from kit.evaluation.program import GraphProgram, as_lm, as_program
from kit.evaluation.report import Report
from kit.evaluation.rows import Row, data_hash
from kit.evaluation.runner import Checks, task_lm
from kit.models import embedders
from kit.models.budget import Budget
from kit.models.factory import suggested_workers
from kit.models.meter import meter
from kit.models.retries import ModelUnavailable
from kit.models.usage import USER_NODE, Usage
from kit.optimize import optimizers
from kit.optimize.cost.goal import Goal
from kit.optimize.cost.optimizer import ModelRace
from kit.optimize.cost.summary import CostSummary
from kit.optimize.estimate import CostEstimate
from kit.optimize.log_compile import CompileLog
from kit.optimize.protection import Grouping
from kit.optimize.result import CompileResult, changed_options, predictor_lines
from kit.optimize.search import Search
from kit.optimize.space import explore_values, with_space
from kit.optimize.splits import Splits, separate, with_labels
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
    lm: Any = None,
    optimizer: Any = "race",
    models: Iterable[Any] | None = None,
    goal: str = "score",
    tolerance: float | None = None,
    point: int | None = None,
    workers: int | None = None,
    budget: Budget | None = None,
    on_interrupt: Callable[[Any], Any] | None = None,
    teacher_lm: Any = None,
    reflection_lm: Any = None,
    threshold: float | None = None,
    checks: Checks | None = None,
    group_by: Names = None,
    protect: Names = None,
    space: Space | None = None,
    seed: int = 0,
    name: str = "compile",
    on_estimate: Callable[[CostEstimate], Any] = lambda estimate: progress.say(str(estimate)),
    **options: Any,
) -> CompileResult:
    """Tune the graph's prompts on `train` and `val`, and measure the gain on `test`. The graph is not changed.

    `lm` answers at every call site, and judges keep their own model.
    The search may give each call site one of `models`. With `goal="cost"` it seeks the cheapest program that scores
    within `tolerance` (0.02) of the graph as it is, and `point` takes another from the frontier that it printed.
    A run becomes a demo when it scores at least `threshold`: by default 0.8, or for Race near the best score seen.
    `group_by` is as for `evaluate`. `protect` names groups, as VALUE or COLUMN=VALUE, that must not get worse.
    With `space`, which lists values by name, `graph` is a function that takes them, and they are raced too.
    `on_estimate` is called before the search, and may raise to call it off. `options` are those of `GraphProgram`.
    """
    check_counts(workers=workers)
    if threshold is not None and not 0 < threshold <= 1:
        raise KitError(f"`threshold` must be above 0 and at most 1, like the metric's scores, not {threshold}.")
    student = as_program(graph, on_interrupt=on_interrupt, **options).reopened()
    if student.options.embedder is not None:
        embedders.embedder(student.options.embedder)  # A wrong one is refused before any call is paid for.
    sought = Goal.of(goal, models, tolerance, point)
    with context.using(lm=as_lm(lm) or context.current().lm, lm_yields=bool(sought.models)):
        workers = workers or suggested_workers(task_lm())
        helpers = as_lm(teacher_lm), as_lm(reflection_lm)
        search = Search(optimizer, optimizers.Settings(metric, workers, threshold, seed, *helpers, checks), sought)
        student = with_space(student, space, search.optimizer)
        if student.space and isinstance(search.optimizer, ModelRace):
            raise KitError('Race `space` in one compile, and then compile its program with `models` or `goal="cost"`.')
        needs_val = test is None or bool(protect) or optimizers.uses_val(search.optimizer)
        splits = separate(train, val, test, cut_val=needs_val, seed=seed, program=student)
        splits = with_labels(splits, metric, search.notes)
        search.grouping = Grouping.of(splits, group_by, protect)
        return _compile(student, splits, search, budget, name, on_estimate)


async def acompile(graph: Any, metric: Metric, **options: Any) -> CompileResult:
    """`compile` for async code. It leaves the running loop free, and runs async nodes and metrics on it."""
    return await on_this_loop(lambda: compile(graph, metric, **options))


def _compile(
    student: GraphProgram,
    splits: Splits,
    search: Search,
    budget: Budget | None,
    name: str,
    on_estimate: Callable[[CostEstimate], Any],
) -> CompileResult:
    metric, workers = search.settings.metric, search.settings.workers
    for rows in splits:
        check_labels(metric, rows)
    check_fields(metric, student)
    method = {"optimizer": type(search.optimizer).__name__.strip("_"), "seed": search.settings.seed}
    params = repeatable(student, metric) | method | search.goal.params()
    params |= {f"{split}_hash": data_hash(rows) for split, rows in splits._asdict().items()}
    params |= {f"{split}_rows": len(rows) for split, rows in splits._asdict().items()}
    score = functools.partial(
        _score, metric=metric, workers=workers, checks=search.settings.checks, group_by=search.grouping.columns
    )

    with tracking.run(name, params) as run, halts_as_errors(), meter() as spent, meter(once_each=True) as cold:
        with CompileLog(run, spent) as log, budget or nullcontext(), ExitStack() as timing:
            estimate = _discover(student, splits, search, workers)
            is_timed = search.goal.is_cost and not estimate.per_row["dollars"]
            timing.enter_context(context.using(needs_seconds=is_timed))
            on_estimate(estimate)
            before = score(student, splits.test, name=f"{name}: before") if splits.test else None
            log.searching(before)
            tuned = search.run(student, splits, before.per_row if before and before.rows else estimate.per_row)
            predictors = predictor_lines(student, tuned)
            after = before
            if before and (any(line.changed for line in predictors) or changed_options(student, tuned)):
                after = score(tuned, splits.test, name=f"{name}: after")
            reports = [before, after]
            if not splits.test and not search.selection_score:
                reports.append(on_val := score(tuned, splits.val, name=f"{name}: val"))
                search.selection_score = on_val.score
            _refuse_if_all_crashed([row for report in reports if report for row in report.rows])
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
            notes=[*search.notes, *_blind_spots(tuned, spent.usage), *_replacements(tuned)],
            run_id=run.id,
            protected=list(search.grouping.protected),
            changed_options=changed_options(student, tuned),
        )
        if (tolerance := search.goal.tolerance) is not None:
            result.cost = CostSummary(tolerance, getattr(search.optimizer, "frontier", None), search.goal.point)
            if result.comparison and result.changed:
                result.cost.measure(result.comparison, cold.usage.total)
            if optimizers.trainers(search.optimizer):
                result.cost.spent = None  # What training cost is not known, so neither is the payback.
        tuned.made_by = method | _record(result, metric, data_hash(splits.test))
        log.finish(result, search.optimizer)
    return result


def _discover(student: GraphProgram, splits: Splits, search: Search, workers: int) -> CostEstimate:
    """Run training rows until every node has been seen, or enough rows have missed the rest."""
    rows = random.Random(0).sample(splits.train, len(splits.train))
    nodes, catalog = set(student.nodes), student.catalog
    probed = 0
    with meter() as probe:
        probes = explore_values(student, rows[:PROBE_BATCH], workers, search.settings.metric)
        while probed < min(len(rows), MAX_PROBE_ROWS * (1 if catalog.sites else 8)):
            batch = rows[probed : probed + PROBE_BATCH]
            probes = explore(student, batch, workers, search.settings.metric, probes)
            probed += len(batch)
            if catalog.sites and nodes <= catalog.visited:
                break
    if not catalog.sites:
        raise nothing_found(student, probes)
    if isinstance(search.optimizer, ModelRace):
        search.optimizer.price_in(probe.usage)
    for trainer in optimizers.trainers(search.optimizer):
        trainer.trainable(student)  # Refuses before the test is paid for.
    search_rows = optimizers.planned_rows(search.optimizer, splits, student)
    estimate = CostEstimate.of(probe.usage, len(probes), search_rows, len(splits.test))
    return replace(estimate, growth=1) if search.goal.is_cost else estimate  # Its candidates cost less than the graph.


def _score(program: GraphProgram, rows: list[dspy.Example], *, metric: Metric, **options: Any) -> Report:
    """An evaluation that only a budget may leave unfinished: after an outage or Ctrl-C there is no going on."""
    report = evaluate(program, metric, rows, **options)
    if isinstance(report.stopped, Interrupted):
        raise KeyboardInterrupt
    if not report.complete and isinstance(report.stopped, ModelUnavailable):
        raise report.stopped
    return report


def _blind_spots(program: GraphProgram, usage: Usage) -> list[str]:
    catalog, notes = program.catalog, escapes(program)
    if unseen := [node for node in program.nodes if node not in catalog.visited and "__" not in node]:
        notes.append(f"No row reached {', '.join(unseen)}; any predictor there keeps its own prompt.")
    tunable = {"", USER_NODE, *(site.node for site in (*catalog.sites, *catalog.late))}
    if direct := sorted(usage.by_node.keys() - tunable):
        notes.append(
            f"The model calls of {', '.join(direct)} go through no predictor or chat model, so they were not tuned."
        )
    return notes


def _replacements(program: GraphProgram) -> list[str]:
    tunings = program.binding().tunings
    names = [
        site.name
        for site in program.sites
        if (tuning := tunings[site.name]) != tuning_of(site, program.stand_ins[site.name], True)
        or (tuning.pool and tuning.pool.is_masked)
    ]
    mend = "To keep it, pass `keep_personal_data=True` or --keep-personal-data."
    return [f"Personal data or keys in the demos of {', '.join(names)} got made-up values. {mend}"] if names else []


def _refuse_if_all_crashed(rows: list[Row]) -> None:
    """Nothing can be said of a program that never ran to its end."""
    if rows and all(row.error for row in rows):
        raise KitError(f"Every row that was to measure the program crashed, the first with {rows[0].error}")


def _record(result: CompileResult, metric: Metric, test_hash: str) -> dict[str, Any]:
    """What a saved program says of the compile that made it."""
    settings = ModelChoice.of(lm).settings if (lm := task_lm()) else {}
    record: dict[str, Any] = {"fingerprint": result.program.saved().fingerprint(), "run_id": result.run_id}
    record |= {"models": sorted((result.after or result).usage.by_model), "settings": settings}
    record |= {"metric": metric_name(metric), "selection_score": result.selection_score}
    if result.before and result.after and result.comparison:
        scores: dict[str, Any] = {
            "before": result.before.score,
            "after": result.after.score,
            "verdict": result.comparison.verdict,
        }
        scores |= {"parity": result.cost.parity.verdict} if result.cost and result.cost.parity else {}
        return record | {"test": scores | {"rows": len(result.after.rows), "data_hash": test_hash}}
    return record
