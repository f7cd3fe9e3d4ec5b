"""A program whose calls run on workers, for optimizers that call it themselves and grade the result."""

import asyncio
from collections.abc import Callable
from typing import Any

import dspy

from kit import context
from kit.bridge.journal import Journal
from kit.bridge.outcome import Outcome
from kit.bridge.program import GraphProgram
from kit.private.dspy.predictors import attach
from kit.temporal.rows.results import Result


class Dispatched(GraphProgram):
    """Outside a fleet's block it is an ordinary program."""

    @classmethod
    def of(cls, program: GraphProgram) -> "Dispatched":
        twin: Any = program.deepcopy()
        twin.__class__ = cls
        return twin

    def explore(self, examples: list[dspy.Example], workers: int) -> list[Exception]:
        with context.using(placement=None):  # Discovery needs the predictors themselves.
            return super().explore(examples, workers)

    def _start(self, inputs: dict[str, Any]) -> Any:
        fleet: Any = context.current().placement
        if fleet is None:
            return super()._start(inputs)
        return _RemoteRun(self, lambda: fleet.run_unscored(self, inputs))


class _RemoteRun:
    """As much of a `Run` as `GraphProgram.forward` uses."""

    def __init__(self, program: GraphProgram, run: Callable[[], Result]) -> None:
        self._program, self._run = program, run
        self.journal, self.outcome = Journal(), Outcome()

    def finish(self, on_event_loop: bool) -> dspy.Prediction:
        result = self._run()
        self.outcome = result.as_outcome()
        if result.error:
            attach(error := result.as_error(self._program.binding.stand_ins), self.outcome)
            raise error
        attach(prediction := result.row["prediction"], self.outcome)
        return prediction

    async def afinish(self) -> dspy.Prediction:
        return await asyncio.to_thread(self.finish, False)
