"""Finding a graph's call sites by running rows through it."""

import logging
from collections.abc import Sequence
from typing import Any

import dspy

from kit import context
from kit.bridge.chat_site import ChatSite
from kit.bridge.outcome import Outcome
from kit.bridge.program import Program
from kit.errors import KitError
from kit.evaluation.conversations.users import with_user_inputs
from kit.evaluation.graph_run import Paused
from kit.evaluation.labelled_demos import Probe, labeller
from kit.evaluation.log_rows import run_traced
from kit.evaluation.pool import as_finished
from kit.evaluation.rows import inputs_of
from kit.models.replay import replayable
from kit.models.retries import describe, supervised

logger = logging.getLogger(__name__)


def discover(program: Program, examples: Sequence[dspy.Example], workers: int) -> None:
    probes = explore(program, examples, workers)
    if not program.stand_ins:
        raise nothing_found(program, probes)
    for note in escapes(program):
        logger.warning("%s", note)


def explore(
    program: Program, examples: Sequence[dspy.Example], workers: int, metric: Any = None, earlier: Sequence[Probe] = ()
) -> list[Probe]:
    """Run the rows, and take on the call sites in the order of their first call. There may be none."""

    def visit(numbered: tuple[int, dspy.Example]) -> tuple[int, Outcome]:
        outcome = run_traced(program, inputs_of(with_user_inputs(program.options.user, numbered[1])), "discovery")
        if isinstance(outcome.error, Paused):
            raise outcome.error  # Whatever comes after the pause would stay unseen.
        return numbered[0], outcome

    # In this process, since a stand-in is made from the call itself.
    with program.catalog.discovering(), context.using(placement=None, row_gate=None), replayable():
        visits = as_finished(visit, list(enumerate(examples)), workers, supervised())
        program.catalog.exploring = True
        try:
            probes = [*earlier, *((examples[number], outcome) for number, outcome in sorted(visits))]
        finally:
            visits.close()
            program.catalog.exploring = False

    def prepare(site: Any) -> None:
        if isinstance(site, ChatSite) and site.samples and probes and program.options.user is None:
            site.labelled_demo = labeller(site, probes, metric)

    program.take_on((entry.site for _, outcome in probes for entry in outcome.observed), prepare)
    return probes


def escapes(program: Program) -> list[str]:
    mend = "Start it with `contextvars.copy_context().run`, or use `.batch()` or `Send`."
    return [
        f"The call {asks} ran in a raw thread, where it cannot be tuned. {mend}"
        for asks in sorted(program.catalog.escaped)
    ]


def nothing_found(program: Program, probes: list[Probe]) -> KitError:
    errors = [outcome.error for _, outcome in probes if outcome.error]
    if notes := escapes(program):
        cause = notes[0]
    elif errors:
        cause = f"{len(errors)} of them failed, the first with {describe(errors[0])}"
    else:
        cause = (
            "The kit tunes DSPy's predictors and LangChain's chat models, not direct calls. Give rows that reach one."
        )
    error = KitError(f"No call sites were found in {len(probes)} rows. {cause}")
    error.__cause__ = errors[0] if errors else None
    return error
