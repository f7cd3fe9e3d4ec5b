"""Race, the default optimizer."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import dspy
from dspy.teleprompt import Teleprompter

from kit.errors import Halt, KitError, halts_as_errors
from kit.evaluation.runner import Runner
from kit.models.budget import BudgetExceeded
from kit.optimize.allowance import Allowance
from kit.optimize.bootstrapping import Bootstrapper, nothing_passed
from kit.optimize.candidates import copy_of, with_prompts
from kit.optimize.demos import Coverage, interleave
from kit.optimize.instructions import propose_wordings
from kit.optimize.pool import Pool
from kit.optimize.proposals import Proposer
from kit.optimize.race_history import History
from kit.optimize.racing import Track

ROWS_A_ROOT = 30  # The allowance grows as the square root of the validation rows,
MOST_PASSES = 4.3  # but never past so many passes over them.
SMALL_RACE = 100  # With fewer runs than this, the openers would be judged on one batch,
MOST_PASSES_OF_FEW = 8.5  # so a few rows may be passed over more often.
FEWEST_ROWS = 40
WITH_INSTRUCTIONS = 1.25
MOST_HELD_OUT = 200


class Race(Teleprompter):
    """Tunes the demos of any DSPy module, and its instructions too when given a `reflection_lm`.

    One pool of passing runs feeds every candidate. Candidates run the same validation rows a few at a time, and
    further rows go to those most likely to overtake the leader. The uncompiled program competes and wins ties.

    `threshold` is the least score that makes a run a demo; by default, a score over 0.5 and near the best seen.
    `teacher_lm` does the bootstrapping. `rows` replaces the default allowance of program runs.

    After `compile`: `history` lists the candidates, `selection_score` is the winner's mean on the validation rows that
    it ran (optimistic, because it was chosen on them), `notes` are sentences for the user, and `stopped` is the
    `BudgetExceeded` that cut the race short, if one did.
    """

    def __init__(
        self,
        metric: Any,
        *,
        seed: int = 0,
        workers: int | None = None,
        threshold: float | None = None,
        teacher_lm: dspy.BaseLM | None = None,
        reflection_lm: dspy.BaseLM | None = None,
        rows: int | None = None,
    ) -> None:
        if threshold is not None and not 0 < threshold <= 1:
            raise KitError(f"threshold must be above 0 and at most 1, like the metric's scores, not {threshold}.")
        if rows is not None and not FEWEST_ROWS <= rows < math.inf:
            raise KitError(f"rows must be {FEWEST_ROWS} or more, to bootstrap and then score each opener, not {rows}.")
        self.metric, self.seed, self.workers, self.threshold = metric, seed, workers, threshold
        self.teacher_lm, self.reflection_lm, self.rows = teacher_lm, reflection_lm, rows
        self.history = History()
        self.selection_score: float | None = None
        self.notes: list[str] = []
        self.stopped: BudgetExceeded | None = None

    def planned_rows(self, train_count: int, val_count: int) -> int:
        """About how many program runs a compile pays for, bootstrapping included. A clear race ends sooner."""
        if self.rows is not None:
            return int(self.rows)
        val_count = val_count or min(train_count // 2, MOST_HELD_OUT)
        floor = max(FEWEST_ROWS, min(SMALL_RACE, MOST_PASSES_OF_FEW * val_count))
        rows = max(floor, min(ROWS_A_ROOT * math.sqrt(val_count), MOST_PASSES * val_count))
        return round(rows * (WITH_INSTRUCTIONS if self.reflection_lm else 1))

    def compile(
        self,
        student: dspy.Module,
        *,
        trainset: Iterable[dspy.Example],
        valset: Iterable[dspy.Example] | None = None,
        teacher: dspy.Module | None = None,
    ) -> dspy.Module:
        """A tuned copy of `student`. When a `Budget` runs out, the best so far."""
        self.history, self.selection_score, self.notes, self.stopped = History(), None, [], None
        if not isinstance(student, dspy.Module) or not student.named_predictors():
            raise KitError("Race needs a dspy.Module that has a predictor. To tune a graph, call kit.compile.")
        rng = random.Random(self.seed)
        train, val = self._kept_apart(_checked("trainset", trainset), _checked("valset", valset or ()), rng)
        track = None
        with halts_as_errors():
            try:
                track = self._prepare(student, teacher, train, val, rng)
                track.race()
            except Halt as halt:
                if not isinstance(halt.error, BudgetExceeded):
                    raise
                self.stopped = halt.error
        return self._conclude(student, track)

    def _prepare(
        self,
        student: dspy.Module,
        teacher: dspy.Module | None,
        train: Sequence[dspy.Example],
        val: Sequence[dspy.Example],
        rng: random.Random,
    ) -> Track:
        runner = Runner(self.metric, workers=self.workers)
        planned = self.planned_rows(len(train), len(val))
        pool = Pool(student, train, self.threshold, rng)
        thorough = any(given is not None for given in (teacher, self.teacher_lm, self.reflection_lm))
        Bootstrapper(pool, runner, teacher or student, self.teacher_lm).fill(planned, thorough=thorough)
        pool.fit_labelled_demos()
        if not pool.passes:
            self.notes.append(nothing_passed([run for _, run in pool.runs]))
        elif bare := [name for name in pool.signatures if not pool.worked[name] and not pool.labelled[name]]:
            self.notes.append(f"No passing training run reached {', '.join(bare)}. Add rows that do, to give it demos.")
        wordings = propose_wordings(student, pool, self.reflection_lm, self.notes) if self.reflection_lm else []
        rows = interleave(map(pool.coverage.describe, rng.sample(val, len(val))), lambda row: row.tags)
        return Track(student, rows, runner, Proposer(pool, wordings, rng), Allowance(planned, student, pool))

    def _conclude(self, student: dspy.Module, track: Track | None) -> dspy.Module:
        if self.stopped:
            raced = track is not None and len(track.field) > 1
            outcome = "this is the best candidate so far" if raced else "no candidate had been scored yet"
            self.notes.append(f"The budget ended the race early: {outcome}.")
        if track is None or not track.field:
            return copy_of(student)
        winner = track.winner()
        self.history, self.selection_score = History.of(track.field, winner), winner.score
        return with_prompts(student, winner.prompts)

    def _kept_apart(
        self, train: list[dspy.Example], val: list[dspy.Example], rng: random.Random
    ) -> tuple[list[dspy.Example], list[dspy.Example]]:
        """No row may be both a demo and a judge of demos."""
        if not train:
            raise KitError("The trainset is empty. Give Race some examples to make demos from.")
        if not val or set(map(_inputs, train)) <= set(map(_inputs, val)):
            return _cut(train, rng)
        judges = set(map(_inputs, val))
        apart = [example for example in train if _inputs(example) not in judges]
        if len(apart) < len(train):
            self.notes.append(f"Training rows that are also validation rows were left out: {len(train) - len(apart)}.")
        return apart, val


def _checked(name: str, examples: Iterable[dspy.Example]) -> list[dspy.Example]:
    rows = list(examples)
    for number, example in enumerate(rows, 1):
        try:
            example.inputs()
        except (AttributeError, ValueError):
            raise KitError(
                f"Row {number} of the {name} is not a dspy.Example with inputs. "
                "Load it with kit.examples(source, inputs=...), or call with_inputs on it."
            ) from None
    return rows


def _inputs(example: dspy.Example) -> str:
    return repr(sorted(example.inputs().items()))


def _cut(train: list[dspy.Example], rng: random.Random) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Hold out half of the rows, with each label in its share."""
    distinct = list({_inputs(example): example for example in train}.values())
    if len(distinct) < 2:
        raise KitError("Race needs two different examples at least: one to learn from and one to judge by.")
    described = Coverage(rng.sample(distinct, len(distinct)), []).rows
    rows = [row.example for row in interleave(described, lambda row: row.tags)]
    held_out = min(len(rows) // 2, MOST_HELD_OUT)
    return rows[:-held_out], rows[-held_out:]
