"""Finding a graph's call sites by running rows through it."""

import logging
from collections.abc import Sequence
from contextlib import closing

import dspy

from kit import context
from kit.bridge.outcome import Outcome
from kit.bridge.program import Program
from kit.errors import KitError
from kit.evaluation.graph_run import Paused
from kit.evaluation.pool import as_finished
from kit.evaluation.rows import inputs_of
from kit.evaluation.run_row import run_row
from kit.models.replay import replayable
from kit.models.retries import describe, supervised

logger = logging.getLogger(__name__)


def discover(program: Program, examples: Sequence[dspy.Example], workers: int) -> None:
    outcomes = explore(program, examples, workers)
    if not program.stand_ins:
        raise nothing_found(program, outcomes)
    for note in escapes(program):
        logger.warning("%s", note)


def explore(program: Program, examples: Sequence[dspy.Example], workers: int) -> list[Outcome]:
    """Run the rows, and take on the call sites in the order of their first call. There may be none."""

    def visit(numbered: tuple[int, dspy.Example]) -> tuple[int, Outcome]:
        outcome = run_row(program, inputs_of(numbered[1]))
        if isinstance(outcome.error, Paused):
            raise outcome.error  # Whatever comes after the pause would stay unseen.
        return numbered[0], outcome

    # In this process, since a stand-in is made from the call itself.
    with program.catalog.discovering(), context.using(placement=None, row_gate=None), replayable():
        visits = as_finished(visit, list(enumerate(examples)), workers, supervised())
        with closing(visits):
            outcomes = [outcome for _, outcome in sorted(visits, key=lambda visit: visit[0])]
    program.take_on(site for outcome in outcomes for site in outcome.sites)
    return outcomes


def escapes(program: Program) -> list[str]:
    mend = "Start it with `contextvars.copy_context().run`, or use `.batch()` or `Send`."
    return [
        f"The call {asks} ran in a raw thread, where it cannot be tuned. {mend}"
        for asks in sorted(program.catalog.escaped)
    ]


def nothing_found(program: Program, outcomes: list[Outcome]) -> KitError:
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if notes := escapes(program):
        cause = notes[0]
    elif errors:
        cause = f"{len(errors)} of them failed, the first with {describe(errors[0])}"
    else:
        cause = "Only DSPy modules can be tuned, not LangChain or direct model calls. Give rows that reach one."
    error = KitError(f"No predictors were found in {len(outcomes)} rows. {cause}")
    error.__cause__ = errors[0] if errors else None
    return error
