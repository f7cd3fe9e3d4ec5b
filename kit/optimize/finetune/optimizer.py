"""`optimizer="finetune"`: DSPy's BootstrapFinetune, for a graph's call sites of either library."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched, chain, takewhile
from typing import Any, cast

import dspy

from kit import context
from kit.errors import Halt, KitError
from kit.evaluation import wording
from kit.evaluation.metric import PASS_MARK, Metric
from kit.evaluation.program import GraphProgram, as_lm
from kit.evaluation.rows import Row
from kit.evaluation.runner import Job, Runner
from kit.models.budget import BudgetExceeded
from kit.optimize.cost.goal import Goal
from kit.optimize.finetune import jobs
from kit.optimize.finetune.chats import Chats
from kit.optimize.race.bootstrapping import nothing_passed

FIRST_ROWS = 4  # They show whether a row is one call, which its label can answer.
BATCH = 256


class Finetune(dspy.BootstrapFinetune):
    """Trains the model that each call site uses, on labels and on passing runs, its own or `teacher_lm`'s.

    With `student_lm`, that model is trained instead, and takes over from those that taught it.
    DSPy's own would train on how it formats a stand-in, which for a LangChain call is not what the model is sent.
    """

    def __init__(
        self,
        metric: Metric | None = None,
        *,
        student_lm: Any = None,
        teacher_lm: Any = None,
        threshold: float | None = None,
        exclude_demos: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(metric, exclude_demos=exclude_demos, **options)
        self.student_lm, self.teacher_lm = as_lm(student_lm), as_lm(teacher_lm)
        self.threshold = threshold or PASS_MARK
        self._runs_again = False  # A compile does, once, if the teacher reaches new call sites.
        self.everywhere: dspy.BaseLM | None = None  # The compile's `lm=`.
        self._notes: list[str] = []
        self._trained: set[str] = set()
        self.stopped: str | None = None

    @classmethod
    def like(cls, stock: dspy.BootstrapFinetune) -> Finetune:
        if stock.adapter or stock.adapter.default_factory():
            mend = "Give it to the model instead: kit.lm(model, adapter=adapter)."
            raise KitError(f"With `adapter`, BootstrapFinetune would train on prompts that are never sent. {mend}")
        twin: Any = copy.copy(stock) if isinstance(stock, cls) else cls()
        vars(twin).update(vars(stock), everywhere=context.current().lm, _runs_again=True)
        return twin

    def seek(self, goal: Goal) -> None:
        """`models=` names the one to train. There is one candidate, so there is no frontier to choose from."""
        if len(goal.models) > 1 or goal.point is not None:
            raise KitError("finetune trains one model. Give only that as `models`, and no `point`.")
        self.student_lm = next(iter(goal.models), self.student_lm)

    def compile(self, student: GraphProgram, trainset: list[dspy.Example], teacher: Any = None) -> GraphProgram:
        try:
            return self._compile(student, trainset, teacher[0] if isinstance(teacher, list) else teacher)
        except KitError as error:
            if context.current().supervision:  # BetterTogether would log it, and go on as if training had not helped.
                raise Halt(error) from error
            raise

    def models_of(self, program: GraphProgram) -> dict[str, dspy.BaseLM]:
        """The model that answers at each call site now."""
        with context.using(lm=self.everywhere):
            binding = program.binding()
            chosen = {site: binding.model_for(site) or self.everywhere for site in program.sites}
        return {site.name: lm or _own_model(site) for site, lm in chosen.items()}

    def trainable(self, program: GraphProgram) -> dict[str, dspy.BaseLM]:
        models = dict.fromkeys(program.stand_ins, self.student_lm) if self.student_lm else self.models_of(program)
        if not (found := {name: lm for name, lm in models.items() if jobs.can_train(lm)}):
            names = ", ".join(sorted({lm.model for lm in models.values()}))
            mend = 'To train a small model in its place, give `models=["local"]` or --models local.'
            raise KitError(f"The graph calls {names}, which DSPy cannot train. {mend}")
        for lm in found.values():
            jobs.check(lm, self._settings_for(lm))
        return found

    def notes_on(self, program: GraphProgram) -> list[str]:
        """BetterTogether may have chosen a program from before the training."""
        if not self._trained or self._trained & {lm.model for lm in program.binding().models.values()}:
            return self._notes
        return ["The program does not use the trained model, which did no better on the validation rows."]

    def _compile(self, program: GraphProgram, rows: Sequence[dspy.Example], teacher: Any) -> GraphProgram:
        self._notes, self._trained, self.stopped = [], set(), None
        models, student = self.trainable(program), program.deepcopy()
        for name in models if self.exclude_demos else ():
            student.stand_ins[name].demos = []
        for name in models:  # These would answer for the model, or lengthen its prompt again.
            vars(student.stand_ins[name]).update(nearest=0, shortcut=None, lm=None)
        chats = Chats(student, models, self.metric, skip_reasoning=not (self.teacher_lm or self.student_lm or teacher))
        runs = self._gather(chats, student, (teacher or program).deepcopy(), rows)
        if self._runs_again and program.catalog.late and not self.stopped:
            self._runs_again = False
            return program
        found = {name: own for name in models if (own := chats.of(name))}
        if not found:
            cause = self.stopped or (nothing_passed(runs).replace("became a demo", "can be learnt") if runs else "")
            raise KitError(f"There is nothing to train on, as no label gives a call's whole reply. {cause}")
        groups: dict[Any, list[str]] = {}
        for name in found:
            groups.setdefault(models[name].model if self.multitask else name, []).append(name)
        for names in groups.values():
            base = models[names[0]]
            trained = jobs.train(base, [chat for name in names for chat in found[name]], self._settings_for(base))
            self._trained.add(trained.model)
            for name in names:  # Each keeps its own settings.
                own = models[name].kwargs
                student.stand_ins[name].lm = trained if own == base.kwargs else trained.copy(**own)
        for name, stand_in in student.stand_ins.items():
            if name not in found:
                student.stand_ins[name] = program.deepcopy().stand_ins[name]
            self._notes.append(_note(name, stand_in.lm, len(found.get(name, ())), chats, name in models))
        return student

    def _gather(self, chats: Chats, student: GraphProgram, teacher: GraphProgram, rows: Sequence[Any]) -> list[Row]:
        """Fill `chats`, and return the runs that failed."""
        rows = random.Random(0).sample(list(rows), len(rows))  # As discovery does, so the first are replayed.
        first, failed = list(self._runs(teacher, rows[:FIRST_ROWS])), []
        if len(student.sites) == 1 and all(run.outcome and len(run.outcome.observed) == 1 for run in first):
            first, rows = [], list(chats.add_labels(rows))
        for run in chain(first, self._runs(teacher, rows[len(first) :])):
            passed = run.status == "ok" and (self.metric is None or run.worth_learning(self.threshold))
            chats.add_run(run, passed)
            if not passed:
                failed.append(replace(run, outcome=None, calls=()))
        return failed

    def _runs(self, teacher: GraphProgram, examples: Sequence[dspy.Example]) -> Iterator[Row]:
        """Until the budget ends them. They run in this process, since a chat is made from the call itself."""
        for stand_in in teacher.stand_ins.values() if self.teacher_lm else ():
            stand_in.lm = self.teacher_lm
        runner = Runner(self.metric, self.num_threads, keep_calls=True)
        for batch in batched(enumerate(examples), BATCH, strict=False):
            if self.stopped:
                return
            work = [Job(teacher, example, index, 0, True, "bootstrapping") for index, example in batch]
            with (
                dspy.context(lm=self.teacher_lm or dspy.settings.lm),
                context.using(lm=self.teacher_lm or context.current().lm, placement=None),
                closing(runner.stream(work, "bootstrapping")) as results,
            ):
                runs = list(takewhile(self._goes_on, results))
            yield from sorted(cast(list[Row], runs), key=lambda run: run.index)

    def _goes_on(self, result: Row | Halt) -> bool:
        if not isinstance(result, Halt):
            return True
        if not isinstance(result.error, BudgetExceeded):
            raise result
        self.stopped = str(result.error)
        return False

    def _settings_for(self, lm: dspy.BaseLM) -> dict[str, Any]:
        """DSPy keys them by the model object, and a LangChain call site has a copy of it."""
        by_name = {each.model: settings for each, settings in self.train_kwargs.items()}
        default = getattr(self.train_kwargs, "default_factory", dict)
        return by_name.get(lm.model) or by_name.get(getattr(lm, "trained_from", None)) or default() or lm.train_kwargs


def _own_model(site: Any) -> dspy.BaseLM:
    if not (model := site.first_call and site.first_call.model):
        raise KitError(f"No row has shown which model {site.name} calls. Give `lm`, the model to train.")
    return as_lm(model)


def _note(name: str, lm: Any, count: int, chats: Chats, can_train: bool) -> str:
    if not count:
        reason = "no label or passing run shows its reply" if can_train else "DSPy cannot train its model"
        return f"{name} was not trained: {reason}."
    sources = f"{wording.count(chats.labelled[name], 'label')} and {count - chats.labelled[name]} from passing runs"
    note = f"{name} now uses {lm.model}, trained on {wording.count(count, 'chat')}: {sources}."
    if name in chats.without_reasoning:
        return f"{note} It learnt to leave `reasoning` empty; give `teacher_lm` to teach that too."
    return note
