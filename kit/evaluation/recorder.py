"""Following one run, to learn which attempts counted and in what order."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import dspy
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.errors import GraphBubbleUp, ParentCommand

from kit import context
from kit.bridge.catalog import Catalog
from kit.bridge.chat_site import ChatCall
from kit.bridge.outcome import Outcome, PredictorCall, Step
from kit.bridge.sites import CallSite
from kit.context import ToolCall
from kit.evaluation.copies import snapshot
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
    caller: Attempt | None = None
    update: Any = None
    finished: bool = False
    crashed: bool = False
    ended: bool = False
    own_threads: dict[str, int] = field(default_factory=dict)  # Numbers its calls of graphs on threads of their own.


@dataclass(eq=False)
class Entry:
    """One call at a call site. It has no prediction if the call failed."""

    site: CallSite | None
    attempt: Attempt
    order: tuple[Any, ...]
    inputs: dict[str, Any]
    call: Any
    results: list[dspy.Prediction] = field(default_factory=list)
    model_calls: Sequence[Call] = ()


class Recorder(BaseCallbackHandler):
    run_inline = True
    raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_agent = True

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.entries: list[Entry] = []
        self.unparsed: CallSite | None = None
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
        attempt = Attempt("/".join(node_path(namespace)), position, inputs, caller)
        self._by_run[run_id] = self._by_namespace[namespace] = self._latest[position] = attempt
        self._by_namespace[without_task_ids(namespace)] = attempt

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        if attempt := self._by_run.pop(run_id, None):
            attempt.update, attempt.finished, attempt.ended = outputs, True, True

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if isinstance(error, ParentCommand):
            self.on_chain_end(error.args[0], run_id=run_id)
        elif (row := context.current().row) and row.abandoned:
            return  # It counts as still running.
        elif attempt := self._by_run.pop(run_id, None):
            attempt.ended = True
            if not isinstance(error, GraphBubbleUp):
                attempt.crashed = True
                self._crashes.append((error, attempt.node))

    def tool_call(self, call: ToolCall) -> None:
        self._tool_calls.append((*self._position(), call))

    @contextmanager
    def call(self, site: CallSite | None, inputs: dict[str, Any], call: Any) -> Iterator[list[Any]]:
        """Around a call at a call site. The list that it yields takes the prediction."""
        halt_if_stopped()
        entry = Entry(site, *self._position(), snapshot(inputs), call)
        self.entries.append(entry)
        keep_calls = (supervision := context.current().supervision) and supervision.keep_calls
        with meter(keep_calls=True) if keep_calls else nullcontext() as calls:
            entry.model_calls = calls.calls if calls else ()
            try:
                yield entry.results
            except dspy.AdapterParseError:
                self.unparsed = site
                raise

    def nodes(self) -> set[str]:
        """Every node that started, whether or not it finished."""
        return {attempt.node for attempt in list(self._by_namespace.values())}

    def in_order(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.order)

    def describe(self, outcome: Outcome, dspy_trace: list[Any]) -> None:
        """Fill in what counted. BestOfN and Refine drop their losing attempts from DSPy's trace."""

        def counted(attempt: Attempt) -> bool:
            ended_well = attempt.finished or outcome.error is not None
            return self._latest[attempt.position] is attempt and ended_well and not self._was_redone(attempt.caller)

        traced = {id(prediction) for _, _, prediction in dspy_trace}
        discarded: list[Call] = []
        latest: dict[str, int] = {}
        for entry in self.in_order():
            if (
                entry.results
                and (id(entry.results[0]) in traced or isinstance(entry.call, ChatCall))
                and counted(entry.attempt)
            ):
                name = entry.site.name if entry.site else ""
                sent = entry.model_calls[-1] if entry.model_calls else None
                before = latest.get(name)
                if (
                    entry.site
                    and before is not None
                    and entry.site.continues(outcome.calls[before].inputs, entry.inputs)
                ):
                    outcome.calls[before] = outcome.calls[before]._replace(continued=True)
                latest[name] = len(outcome.calls)
                call = PredictorCall(name, entry.attempt.node, entry.inputs, entry.results[0], sent)
                outcome.calls.append(call._replace(by_shortcut=entry.call.by_shortcut))
                discarded += entry.model_calls[:-1]  # Replies that did not parse.
            else:
                discarded += entry.model_calls
        outcome.model_calls = [call for call in outcome.model_calls if not any(call is each for each in discarded)]
        attempts = (attempt for _, attempt in sorted(self._latest.items()) if attempt.finished and counted(attempt))
        outcome.steps = [Step(a.node, a.state, a.update) for a in attempts if a.node and "__start__" not in a.node]
        tool_calls = sorted(self._tool_calls, key=lambda noted: noted[1])
        outcome.tool_calls = [call for attempt, _, call in tool_calls if counted(attempt)]
        crashed = (
            node for crash, node in self._crashes if outcome.error and crash in (outcome.error, outcome.error.__cause__)
        )
        still_running = (attempt.node for attempt in reversed(list(self._by_run.values())))
        outcome.crashed_in = next(itertools.chain(crashed, still_running), None) if outcome.error else None

    def _was_redone(self, attempt: Attempt | None) -> bool:
        """Whether it or a caller crashed and began again. What it had finished is then no part of the result."""
        while attempt and not (attempt.crashed and self._latest[attempt.position] is not attempt):
            attempt = attempt.caller
        return attempt is not None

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

    def _position(self) -> tuple[Attempt, tuple[Any, ...]]:
        attempt = self._by_namespace.get(current_namespace(), self._outside)
        return attempt, (attempt.position, *context.next_position())


def _sortable(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple | list):
        return (0, tuple(map(_sortable, value)))
    return (1, value) if isinstance(value, int) else (2, str(value))
