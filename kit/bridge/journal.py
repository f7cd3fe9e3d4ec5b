"""Following one run, to learn which attempts counted and in what order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import dspy
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.errors import GraphBubbleUp, ParentCommand

from kit import context
from kit.bridge.lanes import next_place
from kit.bridge.outcome import Outcome, PredictorCall, Step
from kit.bridge.slots import Slot
from kit.context import ToolCall
from kit.models.meter import meter
from kit.models.retries import halt_if_stopped
from kit.models.usage import Call
from kit.private.langgraph.graphs import is_task_run
from kit.private.langgraph.node_path import current_namespace, namespace_in, node_path, without_task_ids


@dataclass(eq=False)
class Attempt:
    """One execution of a node or a `@task`. A retry or a resume makes another at the same position."""

    node: str
    position: tuple[Any, ...]
    state: Any
    update: Any = None
    finished: bool = False
    ended: bool = False
    own_threads: dict[str, int] = field(default_factory=dict)  # Numbers its calls of graphs on threads of their own.


@dataclass(eq=False)
class Entry:
    """One predictor call. It has no prediction if the call failed."""

    slot: Slot | None
    attempt: Attempt
    order: tuple[Any, ...]
    inputs: dict[str, Any]
    results: list[dspy.Prediction] = field(default_factory=list)
    model_calls: Sequence[Call] = ()


class Journal(BaseCallbackHandler):
    run_inline = True
    raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.unparsed: Slot | None = None
        self._outside = Attempt("", (), None, finished=True)
        self._by_run: dict[UUID, Attempt] = {}
        self._by_namespace: dict[str, Attempt] = {}
        self._latest: dict[tuple[Any, ...], Attempt] = {(): self._outside}
        self._tool_calls: list[tuple[Attempt, tuple[Any, ...], ToolCall]] = []
        self._crashes: list[tuple[BaseException, str]] = []

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        metadata = run.get("metadata") or {}
        is_node = any(tag.startswith("graph:step:") for tag in run.get("tags") or ())
        if not (is_node or is_task_run(run.get("name"), metadata)):
            return
        namespace = namespace_in(metadata)
        if not is_node and (earlier := self._by_namespace.get(namespace)) and not earlier.ended:
            return  # Something within the task that has the task's name.
        halt_if_stopped()
        caller, call = self._caller_of(namespace)
        position = (*caller.position, _sortable((call, metadata["langgraph_step"], metadata["langgraph_path"])))
        attempt = Attempt("/".join(node_path(namespace)), position, inputs)
        self._by_run[run_id] = self._by_namespace[namespace] = self._latest[position] = attempt
        self._by_namespace[without_task_ids(namespace)] = attempt

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        if attempt := self._by_run.pop(run_id, None):
            attempt.update, attempt.finished, attempt.ended = outputs, True, True

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if isinstance(error, ParentCommand):
            self.on_chain_end(error.args[0], run_id=run_id)
        elif attempt := self._by_run.pop(run_id, None):
            attempt.ended = True
            if not isinstance(error, GraphBubbleUp):
                self._crashes.append((error, attempt.node))

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **run: Any) -> None:
        call = ToolCall(serialized["name"], run.get("inputs") or input_str)
        self._tool_calls.append((*self._place(namespace_in(run.get("metadata"))), call))

    @contextmanager
    def predictor_call(self, slot: Slot | None, inputs: dict[str, Any]) -> Iterator[list[dspy.Prediction]]:
        halt_if_stopped()
        entry = Entry(slot, *self._place(current_namespace()), snapshot(inputs))
        self.entries.append(entry)
        keep_calls = (current := context.current().supervision) and current.keep_calls
        with meter(keep_calls=True) if keep_calls else nullcontext() as calls:
            entry.model_calls = calls.calls if calls else ()
            try:
                yield entry.results
            except dspy.AdapterParseError:
                self.unparsed = slot
                raise

    def nodes(self) -> set[str]:
        """Every node that started, whether or not it finished."""
        return {attempt.node for attempt in self._by_namespace.values()}

    def slots_in_order(self) -> list[Slot]:
        return [entry.slot for entry in sorted(self.entries, key=lambda entry: entry.order) if entry.slot]

    def outcome(self, trace: list[Any], error: BaseException | None = None) -> Outcome:
        """What counted. `trace` is DSPy's own, from which BestOfN and Refine drop their losing attempts."""

        def counted(attempt: Attempt) -> bool:
            return self._latest[attempt.position] is attempt and (attempt.finished or error is not None)

        traced = {id(prediction) for _, _, prediction in trace}
        outcome = Outcome(crashed_in=next((node for crash, node in self._crashes if crash is error), None))
        for entry in sorted(self.entries, key=lambda entry: entry.order):
            if entry.results and id(entry.results[0]) in traced and counted(entry.attempt):
                name = entry.slot.name if entry.slot else ""
                sent = entry.model_calls[-1] if entry.model_calls else None
                outcome.calls.append(PredictorCall(name, entry.attempt.node, entry.inputs, entry.results[0], sent))
                outcome.discarded += entry.model_calls[:-1]  # Replies that did not parse.
            else:
                outcome.discarded += entry.model_calls
        attempts = (attempt for _, attempt in sorted(self._latest.items()) if attempt.finished)
        outcome.steps = [Step(a.node, a.state, a.update) for a in attempts if a.node and "__start__" not in a.node]
        tool_calls = sorted(self._tool_calls, key=lambda noted: noted[1])
        outcome.tool_calls = [call for attempt, _, call in tool_calls if counted(attempt)]
        return outcome

    def _caller_of(self, namespace: str) -> tuple[Attempt, tuple[bool, int]]:
        """The attempt that a node runs within, and which of that attempt's calls of a graph it is part of."""
        outer = namespace.rpartition("|")[0]
        above, _, call = outer.rpartition("|")
        on_own_thread = call.startswith(":")
        if not (on_own_thread or call.isdigit()):
            above, call = outer, "0"
        caller = self._by_namespace.get(above) or self._by_namespace.get(without_task_ids(above), self._outside)
        number = caller.own_threads.setdefault(call, len(caller.own_threads)) if on_own_thread else int(call)
        return caller, (on_own_thread, number)

    def _place(self, namespace: str) -> tuple[Attempt, tuple[Any, ...]]:
        attempt = self._by_namespace.get(namespace, self._outside)
        return attempt, (attempt.position, *next_place())


def _sortable(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple | list):
        return (0, tuple(map(_sortable, value)))
    return (1, value) if isinstance(value, int) else (2, str(value))


def snapshot(value: Any) -> Any:
    """Copy containers, since ReAct and many nodes go on to change the history that they passed in."""
    if isinstance(value, dspy.History):
        return value.model_copy(update={"messages": snapshot(value.messages)})
    if type(value) in (dict, defaultdict):
        copied = value.copy()
        copied.update((key, snapshot(item)) for key, item in value.items())
        return copied
    return [snapshot(item) for item in value] if type(value) is list else value
