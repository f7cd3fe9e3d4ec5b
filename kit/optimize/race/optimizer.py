"""Race, the default optimizer."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import dspy
from dspy.teleprompt import Teleprompter

from kit.bridge.program import RunOptions
from kit.errors import Halt, KitError, halts_as_errors
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner, task_lm
from kit.models.budget import BudgetExceeded
from kit.models.retries import supervised
from kit.optimize.labels import interleave
from kit.optimize.race.allowance import Allowance
from kit.optimize.race.bootstrapping import Bootstrapper, nothing_passed
from kit.optimize.race.candidates import Candidate, copy_of
from kit.optimize.race.coverage import Demo
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.race.graph_options import OptionProposer, OptionSelection, allowance_factor, best_teacher
from kit.optimize.race.history import History
from kit.optimize.race.instructions import propose_instructions
from kit.optimize.race.pooling import pool_sites
from kit.optimize.race.proposals import Proposer
from kit.optimize.race.selection import Selection
from kit.optimize.reflection import is_hosted
from kit.optimize.splits import held_out_count, hold_out, input_key
from kit.values import digest

ROWS_A_ROOT = 30  # The allowance grows as the square root of the validation rows,
MOST_PASSES = 4.3  # but never past so many passes over them.
SMALL_RACE = 100  # With fewer runs than this, the first candidates would be judged on one batch,
MOST_PASSES_OF_FEW = 8.5  # so a few rows may be passed over more often.
FEWEST_ROWS = 40
FINALISTS = 8
WITH_INSTRUCTIONS = 1.25
ONLY_LUCK = "No candidate beat the uncompiled program by more than luck. More rows could show a small gain."


class Race(Teleprompter):
    """Tunes the demos of any DSPy module, and its instructions too with a `reflection_lm` or a hosted model.

    One pool of passing runs feeds every candidate. Candidates run the same validation rows a few at a time, and
    further rows go to those most likely to overtake the leader. The uncompiled program stays unless it is beaten
    by more than luck.

    `threshold` is the least score that makes a run a demo; by default, a score over 0.5 and near the best seen.
    `teacher_lm` does the bootstrapping. `rows` replaces the default allowance of program runs. `options`, such as
    `real_tools`, say how a plain module's rows run; a graph's program has its own.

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
        **options: Any,
    ) -> None:
        if threshold is not None and not 0 < threshold <= 1:
            raise KitError(f"threshold must be above 0 and at most 1, like the metric's scores, not {threshold}.")
        if rows is not None and not FEWEST_ROWS <= rows < math.inf:
            raise KitError(f"rows must be {FEWEST_ROWS} or more, to bootstrap and then compare demos, not {rows}.")
        self.metric, self.seed, self.workers, self.threshold = metric, seed, workers, threshold
        self.teacher_lm, self.reflection_lm, self.rows = teacher_lm, reflection_lm, rows
        self.options = RunOptions(**options)
        self.history = History()
        self.finalists: list[tuple[dspy.Module, list[Row]]] = []  # The uncompiled program, the winner, the next best.
        self.selection_score: float | None = None
        self.notes: list[str] = []
        self.stopped: BudgetExceeded | None = None

    def planned_rows(self, train_count: int, val_count: int, student: dspy.Module | None = None) -> int:
        """About how many program runs a compile pays for, bootstrapping included. A clear race ends sooner."""
        return self._usual_rows(train_count, val_count, student)

    def _usual_rows(self, train_count: int, val_count: int, student: dspy.Module | None) -> int:
        if self.rows is not None:
            return int(self.rows)
        val_count = val_count or held_out_count(train_count)
        floor = max(FEWEST_ROWS, min(SMALL_RACE, MOST_PASSES_OF_FEW * val_count))
        rows = max(floor, min(ROWS_A_ROOT * math.sqrt(val_count), MOST_PASSES * val_count))
        return round(rows * (WITH_INSTRUCTIONS if self._writer() else 1) * allowance_factor(student))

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
        self.finalists = []
        if not isinstance(student, dspy.Module) or not student.named_predictors():
            raise KitError("Race needs a dspy.Module that has a predictor. To tune a graph, call kit.compile.")
        rng = random.Random(self.seed)
        train, val = self._kept_apart(_checked("trainset", trainset), _checked("valset", valset or ()))
        selection = winner = None
        with halts_as_errors(), supervised():  # As one run, which a batch whose prompts all overflow does not stop.
            try:
                selection = self._prepare(student, teacher, train, val, rng)
                winner = selection.run()
            except Halt as halt:
                if not isinstance(halt.error, BudgetExceeded):
                    raise
                self.stopped = halt.error
        return self._conclude(student, selection, winner)

    def _writer(self) -> dspy.BaseLM | None:
        """The model that writes instructions. A capable one gains more from them than from demos."""
        return self.reflection_lm or (task_lm() if is_hosted(task_lm()) else None)

    def _prepare(
        self,
        student: dspy.Module,
        teacher: dspy.Module | None,
        train: Sequence[dspy.Example],
        val: Sequence[dspy.Example],
        rng: random.Random,
    ) -> Selection:
        runner = Runner(self.metric, workers=self.workers, options=self.options)
        planned = self.planned_rows(len(train), len(val), student)
        writer = self._writer()
        pool = DemoPool(student, train, self.threshold, rng)
        thorough = any(given is not None for given in (teacher, self.teacher_lm, writer))
        if has_options := allowance_factor(student) > 1:
            teacher = teacher or best_teacher(student, pool, runner, self.teacher_lm)
        bootstrapper = Bootstrapper(pool, runner, teacher or student, self.teacher_lm)
        bootstrapper.fill(self._usual_rows(len(train), len(val), student), thorough=thorough)
        pool.fit_labelled_demos()
        if not pool.passes:
            self.notes.append(nothing_passed([run for _, run in pool.runs]))
        elif bare := [name for name in pool.signatures if not pool.worked[name] and not pool.labelled[name]]:
            self.notes.append(f"No passing training run reached {', '.join(bare)}. Add rows that do, to give it demos.")
        wordings = propose_instructions(student, pool, writer, self.notes) if writer else []
        val = list({digest(example.inputs()): example for example in val}.values())  # A copy is no new evidence.
        rows = interleave(map(pool.coverage.describe, rng.sample(val, len(val))), lambda row: row.tags)
        allowance = Allowance(planned, student, pool, strict=self.rows is not None)
        proposer: Any = Proposer(pool, wordings, rng, lambda: pool_sites(student, pool, self.notes))
        if has_options:
            proposer = OptionProposer(proposer, student, rng, self.notes)
            return OptionSelection(student, rows, runner, proposer, allowance)
        return self._selection(student, rows, runner, proposer, allowance)

    def _selection(
        self, student: dspy.Module, rows: Sequence[Demo], runner: Runner, proposer: Proposer, allowance: Allowance
    ) -> Selection:
        return Selection(student, rows, runner, proposer, allowance)

    def _conclude(self, student: dspy.Module, selection: Selection | None, winner: Candidate | None) -> dspy.Module:
        if self.stopped:
            raced = selection is not None and len(selection.candidates) > 1
            outcome = "this is the best candidate so far" if raced else "no candidate had been scored yet"
            self.notes.append(f"The budget ended the race early: {outcome}.")
        if selection is None or not selection.candidates:
            return copy_of(student)
        winner = winner or selection.best_so_far()
        if winner is selection.candidates[0]:
            self.notes += _why_unchanged(selection.candidates)
        self.history, self.selection_score = History.of(selection.candidates, winner), winner.score
        ranked = sorted(zip(self.history, selection.candidates, strict=True), key=lambda pair: -pair[0].estimate)
        finalists = dict.fromkeys([selection.candidates[0], winner, *(candidate for _, candidate in ranked)])
        self.finalists = [(each.program(student), each.rows) for each in list(finalists)[:FINALISTS]]
        return winner.program(student)

    def _kept_apart(
        self, train: list[dspy.Example], val: list[dspy.Example]
    ) -> tuple[list[dspy.Example], list[dspy.Example]]:
        """No row may be both a demo and a validation row."""
        if not train:
            raise KitError("The trainset is empty. Give Race some examples to make demos from.")
        in_val = set(map(input_key, val))
        apart = [example for example in train if input_key(example) not in in_val]
        if not val or not apart:
            return hold_out(train, self.seed)
        if len(apart) < len(train):
            self.notes.append(f"Training rows that are also validation rows were left out: {len(train) - len(apart)}.")
        return apart, val


def _why_unchanged(candidates: Sequence[Candidate]) -> list[str]:
    rows = [row for candidate in candidates for row in candidate.rows]
    if all(row.status != "ok" for row in rows):
        [(error, _)] = Counter(row.error for row in rows).most_common(1)
        return [f"Every validation run crashed, so nothing was changed. Mend this first: {error}"]
    if any(candidate.lead_over(candidates[0]) > 0 for candidate in candidates):
        return [ONLY_LUCK]
    return []


def _checked(name: str, examples: Iterable[dspy.Example]) -> list[dspy.Example]:
    rows = list(examples)
    for number, example in enumerate(rows, 1):
        try:
            example.inputs()
        except AttributeError, ValueError:
            raise KitError(
                f"Row {number} of the {name} is not a dspy.Example with inputs. "
                "Load it with kit.examples(source, inputs=...), or call with_inputs on it."
            ) from None
    return rows
