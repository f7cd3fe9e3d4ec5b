"""Filling the pool: a teacher runs training rows in parallel batches, until every predictor and label has demos."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import dspy

from kit import context
from kit.errors import KitError
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.race.candidates import Prompt, copy_of, with_prompts
from kit.optimize.race.coverage import Demo
from kit.optimize.race.demo_pool import DemoPool, lowest_score

BATCH = 6
FEWEST_PASSES = 6
LIGHT_PASSES = 12
WANTED_PASSES = 16
WANTED_A_PREDICTOR = 3
TEACHER_LABELLED = 16
TEACHER_WORKED = 4
USUAL_SHARE = 0.15  # Of the race's rows.
LIGHT_SHARE = 0.1
HARD_SHARE = 0.5  # When hardly anything passes.
LAST_RESORT = 0.01


class Bootstrapper:
    def __init__(self, pool: DemoPool, runner: Runner, teacher: dspy.Module, teacher_lm: dspy.BaseLM | None) -> None:
        self._pool, self._runner, self._teacher, self._lm = pool, runner, teacher, teacher_lm
        self._taught = {name for name, predictor in teacher.named_predictors() if predictor.demos}
        if missing := sorted(pool.signatures.keys() - dict(teacher.named_predictors()).keys()):
            raise KitError(f"The teacher has no predictor named {missing[0]}. Give a teacher built like the student.")

    def fill(self, allowance: int, *, thorough: bool) -> None:
        """Unless `thorough`, a lone predictor whose fields are all in the labels gets only a light pool."""
        pool = self._pool
        tried: dict[bool, set[Demo]] = {True: set(), False: set()}
        labelled = True
        prompts = self._prompts(labelled)
        while not pool.runs or self._wants_more(allowance, thorough):
            rows = self._next_rows(prompts, tried[labelled], tried[not labelled])
            if not rows:
                return
            pool.add(list(zip(rows, self._run(prompts, rows), strict=True)))
            tried[labelled].update(rows)
            if 3 * sum(row in rows for row, _ in pool.passes) < len(rows):
                # Labelled demos can mislead, above all when they lack a field, so a failing teacher tries without.
                other = self._prompts(not labelled)
                if other != prompts:
                    labelled, prompts = not labelled, other

    def run_batch(self) -> list[Row]:
        """One batch, of rows that no teacher has run if there are any."""
        prompts = self._prompts(labelled=True)
        rows = self._next_rows(prompts, set(), {row for row, _ in self._pool.runs})
        runs = self._run(prompts, rows)
        self._pool.add(list(zip(rows, runs, strict=True)))
        return runs

    def _wants_more(self, allowance: int, thorough: bool) -> bool:
        pool = self._pool
        spent = len(pool.runs)
        if not thorough and len(pool.signatures) == 1 and pool.labels_suffice(*pool.signatures):
            affordable = spent + BATCH <= allowance * LIGHT_SHARE or (not pool.passes and spent < 2 * BATCH)
            return len(pool.passes) < LIGHT_PASSES and affordable
        if len(pool.passes) < FEWEST_PASSES:
            return spent + BATCH <= allowance * HARD_SHARE
        shown = {tag for row, _ in pool.passes for tag in row.tags}
        lacking = len(pool.passes) < WANTED_PASSES or self._short_of_demos() or pool.coverage.labels - shown
        return bool(lacking) and spent + BATCH <= allowance * USUAL_SHARE

    def _short_of_demos(self) -> set[str]:
        return {name for name, demos in self._pool.worked.items() if len(demos) < WANTED_A_PREDICTOR}

    def _prompts(self, labelled: bool) -> dict[str, Prompt]:
        pool, prompts = self._pool, {}
        for name in pool.signatures.keys() - self._taught:
            complete = pool.labels_suffice(name)
            worked = [] if complete else pool.coverage.choose(pool.worked[name], TEACHER_WORKED)
            count = TEACHER_LABELLED - len(worked) if labelled or (complete and pool.passes) else 0
            prompts[name] = Prompt((*worked, *pool.coverage.choose(pool.labelled[name], count, given=worked)))
        return prompts

    def _next_rows(self, prompts: dict[str, Prompt], tried: set[Demo], tried_otherwise: set[Demo]) -> list[Demo]:
        pool, short = self._pool, self._short_of_demos()
        # A row that is among the teacher's demos needs a prompt of its own, which no prefix cache holds.
        shown = {demo.row for prompt in prompts.values() for demo in prompt.demos}
        return pool.coverage.choose(
            [row for row in pool.rows if row not in tried],
            BATCH,
            given=[row for row, _ in pool.passes],
            weights={row: LAST_RESORT for row in pool.rows if row.row in shown or row in tried_otherwise},
            like=[row for row, run in pool.runs if pool.passes and any(name in short for name, _, _ in run.trace)],
        )

    def _run(self, prompts: dict[str, Prompt], rows: Sequence[Demo]) -> list[Row]:
        teacher = with_prompts(self._teacher, prompts)
        if self._lm is not None:
            for predictor in teacher.predictors():
                predictor.lm = self._lm
        pairs = [(_without_answer(row.example, teacher), row.example) for row in rows]
        with dspy.context(lm=self._lm or dspy.settings.lm), context.using(lm=self._lm or context.current().lm):
            return self._runner.run_each(pairs, bootstrapping=True, label="bootstrapping")


def _without_answer(example: dspy.Example, teacher: dspy.Module) -> dspy.Module:
    """The teacher without the demos that would give this row's answer away."""
    inputs = example.inputs()

    def gives_away(demo: Any) -> bool:
        shared = [key for key in inputs if key in demo]
        return bool(shared) and all(str(demo[key]) == str(inputs[key]) for key in shared)

    if not any(gives_away(demo) for predictor in teacher.predictors() for demo in predictor.demos):
        return teacher
    teacher_copy = copy_of(teacher)
    for predictor in teacher_copy.predictors():
        predictor.demos = [demo for demo in predictor.demos if not gives_away(demo)]
    return teacher_copy


def nothing_passed(runs: Sequence[Row]) -> str:
    failure, count = Counter(_failure(run) for run in runs).most_common(1)[0]
    best = max(map(lowest_score, runs))
    note = f"None of the {len(runs)} training runs passed, so no run became a demo. "
    note += f"The commonest failure ({count} of {len(runs)}): {failure.rstrip('.')}. "
    mend = f"The best score was {best:.2g}; if that is a good run, set the threshold to it."
    return note + (mend if best else "Check the metric, or bootstrap with a stronger teacher model.")


def _failure(run: Row) -> str:
    reason = str(run.error or run.feedback or "").strip()
    return reason.splitlines()[0][:200] if reason else f"the metric gave {lowest_score(run):.2g}"
