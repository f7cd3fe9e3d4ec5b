"""Running one row through a graph, on a throwaway thread."""

import dataclasses
import inspect
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import dspy
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt
from pydantic import BaseModel

from kit import context
from kit.bridge.binding import ActiveBinding
from kit.bridge.outcome import FinalState, Outcome
from kit.bridge.program import Program
from kit.context import RunningRow
from kit.errors import Halt, KitError
from kit.evaluation.conversations.transcript import ToolResults
from kit.evaluation.conversations.turns import Conversation
from kit.evaluation.copies import own_copy
from kit.evaluation.recorder import Recorder
from kit.evaluation.traces.columns import PAUSE_ANSWERS, REPLAYED, THREAD_STATE
from kit.private.langgraph.checkpoints import saver_of
from kit.private.langgraph.graphs import needs_event_loop
from kit.runtime.loop import wait_for_users
from kit.tracking.scorers import scorers_in_use
from kit.tracking.served_runs import ROW_MARK

MAX_STEPS = 200
# How LangGraph's nodes, LangChain's tools and its middleware refuse a sync call.
_ASYNC_ONLY = ("No synchronous function provided", "does not support sync invocation", "Synchronous implementation of")

_is_async: WeakKeyDictionary[Pregel, bool] = WeakKeyDictionary()


class Paused(KitError):
    """The graph asked a question that nobody answered, so the run did not finish."""


class NeedsEventLoop(Exception):
    """The graph has turned out to be async, and its rows will run so from now on."""


class GraphRun:
    def __init__(
        self, program: Program, inputs: dict[str, Any], row: RunningRow, awaited: bool, answers: list[Any]
    ) -> None:
        """`answers` are for its first pauses, in order."""
        self.program, self.graph, self.options, self.inputs = program, program.source, program.options, inputs
        is_conversation = self.options.user is not None and not self.options.start
        self._tools, self._answers = ToolResults(), deque(own_copy(answers))
        talk = Conversation(program, inputs, input_keys(self.graph), self._tools) if is_conversation else None
        self._conversation = talk
        check_inputs(self.graph, {} if self.options.start else talk.inputs if talk else inputs)
        if self.graph not in _is_async:
            _is_async[self.graph] = needs_event_loop(self.graph)
        self._awaited = awaited or _is_async[self.graph]
        self._row, self._recorder = row, Recorder(program.catalog)
        row.graph, row.recorder, row.tool_calls = self.graph, self._recorder, _Reported(self._recorder)
        self._binding = program.binding()
        self._dspy_trace: list[Any] = []
        self._state: Any = None
        self._context: Any = None
        self._pauses: list[Interrupt] | None = None
        own_limit = merge_configs(self.graph.config, self.options.config).get("recursion_limit", MAX_STEPS)
        # LangChain's agents come with a limit near 10,000, which is no cap.
        self._max_steps = self.options.max_steps or (own_limit if own_limit < 9_000 else MAX_STEPS)

    def run(self) -> None:
        with self._isolated() as options:
            for payload in self._payloads():
                if self._awaited:
                    wait_for_users(self._astream(payload, options))
                    continue
                for mode, chunk in self.graph.stream(payload, **options):
                    self._read(mode, chunk)

    async def _astream(self, payload: Any, options: dict[str, Any]) -> None:
        async for mode, chunk in self.graph.astream(payload, **options):
            self._read(mode, chunk)

    def describe(self, outcome: Outcome) -> None:
        """Fill in the final state and the steps, and tell the program what the row has shown of its call sites."""
        recorder, stand_ins = self._recorder, self.program.stand_ins
        recorder.describe(outcome, self._dspy_trace)
        outcome.context, outcome.paused = self._context, self._pauses is not None
        outcome.results = self._tools.results
        recorder.catalog.visited.update(recorder.nodes())
        catalog, observed = recorder.catalog, [entry for entry in recorder.in_order() if entry.site]
        keeps_calls = (supervision := context.current().supervision) and supervision.keep_calls
        outcome.observed = observed if catalog.exploring or keeps_calls else []
        talk = self._conversation
        said = {"messages": talk.transcript.messages} if talk else {}  # So that no turn is taken for the prompt's own.
        for entry in observed:
            site: Any = entry.site
            site.rows.add(self._row.key)
            if catalog.exploring or site in catalog.late:
                site.learn_row(self._row.key, self.inputs | said, entry.call)
        if outcome.error is None:
            values = _state_defaults(self.graph) | _as_values(self._state)
            outcome.prediction = FinalState.of(talk.added_to(values) if talk else values, outcome)
        elif isinstance(outcome.error, dspy.AdapterParseError) and recorder.unparsed:
            stand_in = stand_ins.get(recorder.unparsed.name)  # GEPA finds the predictor by the error's signature.
            outcome.error.signature = stand_in.signature if stand_in else outcome.error.signature

    @contextmanager
    def _isolated(self) -> Iterator[dict[str, Any]]:
        given, thread = self.options.context, str(uuid.uuid4())
        self._context = given(own_copy(self.inputs)) if inspect.isroutine(given) else given
        ours: Any = {"configurable": {"thread_id": thread}, "callbacks": [self._recorder]}
        listeners = dspy.settings.callbacks
        if self._conversation or scorers_in_use():
            ours["callbacks"].append(tools := self._tools)
            listeners, self._row.on_tool_result = [*listeners, tools.for_dspy], tools.add
        own = self.graph.config or {}  # Early releases of LangGraph 1.2 let a run's config replace these parts whole.
        marked: Any = {
            "metadata": {**own.get("metadata", {}), ROW_MARK: True},
            "configurable": own.get("configurable", {}),
        }
        config = merge_configs(marked, self.options.config, ours) | {"recursion_limit": self._max_steps}
        if self.options.start:
            own_copy(self.options.start).write_to(saver_of(self.graph, config), thread)
        with (
            dspy.context(trace=self._dspy_trace, caller_modules=[], callbacks=listeners),
            context.using(binding=ActiveBinding(self._binding, recorder=self._recorder).follow_callers()),
        ):
            parent_run = var_child_runnable_config.set(None)
            try:
                modes = ["values", "updates"]
                yield {"config": config, "context": self._context, "stream_mode": modes, "durability": "exit"}
            except GraphRecursionError as error:
                mend = "Give the graph an exit, or raise `max_steps`."
                raise GraphRecursionError(f"The run passed the cap of {self._max_steps} steps. {mend}") from error
            except (TypeError, NotImplementedError) as error:
                if self._awaited or not any(sign in str(error) for sign in _ASYNC_ONLY):
                    raise
                _is_async[self.graph] = True
                raise NeedsEventLoop from error
            finally:
                var_child_runnable_config.reset(parent_run)

    def _payloads(self) -> Iterator[Any]:
        """The row's inputs, or each turn of its conversation. A replay has no inputs."""
        for turn in self._conversation.payloads() if self._conversation else [self.inputs]:
            yield from self._with_answers(None if self.options.start else own_copy(turn))

    def _with_answers(self, payload: Any) -> Iterator[Any]:
        """The payload, then the answer to each pause. A replay or a conversation may end at one."""
        for _ in range(self._max_steps):
            self._pauses = None
            yield payload
            if self._pauses is None or (self.options.start and not self.options.on_interrupt):
                return
            asks_the_user = not self.options.on_interrupt and [type(pause.value) for pause in self._pauses] == [str]
            if self._pauses and len(self._answers) >= len(self._pauses):
                payload = Command(resume={pause.id: self._answers.popleft() for pause in self._pauses})
            elif not (self._conversation and asks_the_user):
                payload = self._answer(self._pauses)
            elif (payload := self._conversation.answer(self._pauses[0].value)) is None:
                return
        raise Paused(f"The graph paused {self._max_steps} times in one row. Check what `on_interrupt` answers.")

    def _answer(self, pauses: list[Interrupt]) -> Command[Any] | None:
        if (on_interrupt := self.options.on_interrupt) is None:
            request = f" with {pauses[0].value!r:.200}" if pauses else " at a breakpoint"
            raise Paused(f"The graph paused{request}. Give the answer with `on_interrupt=` or --on-interrupt.")
        if not pauses:
            answer = on_interrupt(None)
            return answer if isinstance(answer, Command) else None
        answers = {pause.id: on_interrupt(pause.value) for pause in pauses}
        return next((a for a in answers.values() if isinstance(a, Command)), Command(resume=answers))

    def _read(self, mode: str, chunk: Any) -> None:
        paused = isinstance(chunk, dict) and "__interrupt__" in chunk
        if mode == "updates" and paused:
            self._pauses = [*(self._pauses or ()), *chunk["__interrupt__"]]
        elif mode == "values" and not paused:
            self._state = chunk
            if self._conversation:
                self._conversation.read_state(_as_values(chunk))
        elif self._conversation and not paused:
            self._conversation.read_updates(chunk)


def _as_values(state: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(state):
        state = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return dict(state) if isinstance(state, Mapping | BaseModel) else {"output": state}


class _Reported(list[Any]):
    """A row's tool calls, of which the recorder notes the node."""

    def __init__(self, recorder: Recorder) -> None:
        self.append = recorder.tool_call  # type: ignore[method-assign]


def _state_defaults(graph: Pregel) -> dict[str, Any]:
    """LangGraph leaves out of its result the keys that no node wrote, even where the state gives a default."""
    schema = getattr(getattr(graph, "builder", None), "output_schema", None)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return dict(schema.model_construct())
    if not dataclasses.is_dataclass(schema):
        return {}
    missing = dataclasses.MISSING
    fields = [f for f in dataclasses.fields(schema) if f.default is not missing or f.default_factory is not missing]
    return {f.name: f.default if f.default_factory is missing else f.default_factory() for f in fields}


def input_keys(graph: Pregel) -> list[str] | None:
    """None for a functional graph, or one whose state is a plain dict."""
    builder = getattr(graph, "builder", None)
    keys = list(builder.schemas[builder.input_schema]) if builder else ["__root__"]
    return None if "__root__" in keys else keys


def as_served(graph: Pregel, given: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The inputs with what their thread held in production, and the answers that its pauses got there."""
    if given.keys().isdisjoint(REPLAYED):
        return given, []
    accepted = input_keys(graph) or []
    replayed = {name: given[name] for name in REPLAYED if name in given and name not in accepted}
    state = {name: value for name, value in (replayed.get(THREAD_STATE) or {}).items() if name in accepted}
    inputs = {name: value for name, value in given.items() if name not in replayed}
    return state | inputs, replayed.get(PAUSE_ANSWERS) or []


def check_inputs(graph: Pregel, inputs: dict[str, Any]) -> None:
    """LangGraph drops an input that it does not know."""
    accepted = input_keys(graph)
    if accepted is not None and (unknown := [name for name in inputs if name not in accepted]):
        mend = f"Its state takes: {', '.join(accepted)}. Rename the column, or change `inputs`."
        raise Halt(KitError(f"The graph has no input named {unknown[0]!r}. {mend}"))
