"""Running a thread again from a checkpoint, many times, with and without one change."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dspy
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START

from kit import context
from kit.errors import Halt, KitError, halts_as_errors
from kit.evaluation.program import GraphProgram, as_lm
from kit.evaluation.rows import Row
from kit.evaluation.runner import Job, Runner
from kit.evaluation.statistics import mean_interval, paired_interval
from kit.models.usage import Usage
from kit.private.langgraph.checkpoints import empty_channel, has_next_step
from kit.runtime.checkpoints import upkeep
from kit.runtime.checkpoints.extract import address
from kit.runtime.threads import Threads, check_keys

Interval = tuple[float, float]
_EXAMPLE = dspy.Example(replay=True).with_inputs("replay")  # The runner wants a row; the state is the real input.


@dataclass(frozen=True)
class Action:
    """The share of trials that took an action, with 95% intervals. The last four are None if nothing was changed."""

    name: str
    rate: float
    interval: Interval
    changed_rate: float | None = None
    changed_interval: Interval | None = None
    difference: float | None = None
    difference_interval: Interval | None = None

    @property
    def verdict(self) -> str:
        low, high = self.difference_interval or (0, 0)
        return "more often" if low > 0 else "less often" if high < 0 else "unclear"


@dataclass(frozen=True)
class Replay:
    checkpoint: str
    trials: int
    actions: list[Action]
    usage: Usage


def replay(
    threads: Threads,
    thread_id: str,
    at: str | int | None = None,
    *,
    trials: int = 20,
    state: dict[str, Any] | None = None,
    instructions: dict[str, str] | None = None,
    lm: Any = None,
    action: str | Callable[[dspy.Prediction], Any] | None = None,
    workers: int | None = None,
    **options: Any,
) -> Replay:
    """Count the actions that follow a checkpoint (by default, the start of the thread's latest turn).

    One of `state`, `instructions` (by predictor or node) and `lm` is the change to compare. An action is a node that
    ran or a tool that was called; `action` counts the values of a state key, or of a function of the final state,
    instead. `options` are those of `GraphProgram`. Trials run as evaluation rows do, and write nothing lasting.
    """
    changes = sum(map(bool, (state, instructions, lm)))
    if trials < 1 or changes > 1:
        raise KitError("A replay takes at least one trial and at most one change: a state, an instruction or a model.")
    if isinstance(action, str):
        check_keys(threads.graph, {action: None})
    source = _starting_point(threads, thread_id, at)
    options = {"config": threads.config, "context": threads.context, **options}
    program = GraphProgram(threads.graph, start=upkeep.extract(threads.saver, source, afresh=True), **options)
    changed = _with_state(program, source, state) if state else program
    changed = _with_instructions(program, instructions) if instructions else changed
    before = _run_trials(program, trials, workers)
    with context.using(lm=as_lm(lm) or context.current().lm):
        after = _run_trials(changed, trials, workers) if changes else []
    if lm and not any(row.usage.total.calls for row in after):
        raise KitError(
            "No model was called after that checkpoint, so another could change nothing. Choose an earlier one."
        )
    usage = sum((row.usage for row in before + after), Usage())
    taken = [[_actions(row, action) for row in rows] for rows in (before, after)]
    return Replay(source.checkpoint["id"], trials, _compare(*taken), usage)


def _starting_point(threads: Threads, thread_id: str, at: str | int | None) -> CheckpointTuple:
    source = threads.checkpoint(thread_id, at)
    if at is None:
        source = next(threads.saver.list(address(thread_id), filter={"source": "input"}, limit=1), source)
    if not has_next_step(source.checkpoint):
        raise KitError(f"Nothing runs after that checkpoint of thread {thread_id!r}. Choose an earlier one.")
    return source


def _with_state(program: GraphProgram, source: CheckpointTuple, state: dict[str, Any]) -> GraphProgram:
    check_keys(program.source, state)
    if source.config["configurable"]["checkpoint_ns"]:
        raise KitError("The state can be changed only at a checkpoint of the outer graph. Choose one from the history.")
    changed = program.with_options(start=copy.deepcopy(program.options.start))
    [checkpoint] = (saved.checkpoint for saved in changed.options.start.checkpoints if saved.config == source.config)
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    for key, value in state.items():
        if isinstance(values.get(START), dict) and key in values[START]:
            values[START][key] = value  # The input is about to be applied, and would undo a change to the state.
        else:
            channel = empty_channel(program.source.channels[key])  # type: ignore[arg-type]
            channel.update([value])
            values[key] = channel.get()
            versions.setdefault(key, min(versions.values()))
    return changed


def _with_instructions(program: GraphProgram, instructions: dict[str, str]) -> GraphProgram:
    changed = program.deepcopy() if program.sites else program.reopened().discover([_EXAMPLE])
    predictors = dict(changed.named_predictors())
    for name, text in instructions.items():
        matches = [name] if name in predictors else [known for known in predictors if known.startswith(f"{name}:")]
        if len(matches) != 1:
            raise KitError(f"{name!r} does not name one predictor. Choose from: {', '.join(predictors)}.")
        predictor = predictors[matches[0]]
        predictor.signature = predictor.signature.with_instructions(text)
    return changed


def _run_trials(program: GraphProgram, trials: int, workers: int | None) -> list[Row]:
    # Trial 0 would be served the original run's cached replies.
    jobs = [Job(program, _EXAMPLE, index, trial=index + 1, label="replay") for index in range(trials)]
    runner = Runner(lambda example, prediction: 1.0, workers=workers)
    rows = []
    with halts_as_errors():
        for row in runner.stream(jobs, "replay"):
            if isinstance(row, Halt):
                raise row
            rows.append(row)
    if all(row.error for row in rows):
        raise KitError(f"Every trial failed. The first said: {rows[0].error}")
    return sorted(rows, key=lambda row: row.index)


def _actions(row: Row, action: str | Callable[[dspy.Prediction], Any] | None) -> list[str]:
    if row.prediction is None or (outcome := row.outcome) is None:
        return ["error"]
    if action is not None:
        return [str(action(row.prediction)) if callable(action) else f"{action} = {row.prediction.get(action)}"]
    taken = [f"node {node}" for node in outcome.path] + [f"tool {call.name}" for call in outcome.tool_calls]
    return [*taken, "pause"] if outcome.paused else taken


def _compare(before: list[list[str]], after: list[list[str]]) -> list[Action]:
    actions = []
    for name in dict.fromkeys(name for taken in before + after for name in taken):
        old, new = ([float(name in taken) for taken in arm] for arm in (before, after))
        rate, changed_rate = sum(old) / len(old), sum(new) / len(old)
        # Trial k has the same sample on both sides, so the trials pair up.
        comparison = (changed_rate, mean_interval(new), changed_rate - rate, paired_interval(old, new)) if new else ()
        actions.append(Action(name, rate, mean_interval(old), *comparison))
    return actions
