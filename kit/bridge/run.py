"""Running one row through a graph, on a throwaway thread."""

import copy
import dataclasses
import inspect
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dspy
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt
from pydantic import BaseModel

from kit import context
from kit.bridge.binding import Binding, Scope, active, watching_for_escapes
from kit.bridge.isolation import sandboxed
from kit.bridge.journal import Journal
from kit.bridge.outcome import Outcome
from kit.context import RunningRow, ToolCall
from kit.errors import Halt, KitError
from kit.private.dspy.predictors import attach
from kit.runtime.loop import wait_for_users

MAX_STEPS = 200


class Paused(KitError):
    """The graph asked a question that nobody answered, so the run did not finish."""


@dataclasses.dataclass(frozen=True)
class RunOptions:
    on_interrupt: Callable[[Any], Any] | None = None
    config: RunnableConfig | None = None
    context: Any = None
    max_steps: int | None = None
    allow_effects: bool = False
    real_tools: Collection[str] = ()
    stand_ins: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    row_timeout: float | None = None
    keep_personal_data: bool = False


class Run:
    def __init__(self, graph: Pregel, binding: Binding, options: RunOptions, inputs: dict[str, Any]) -> None:
        check_inputs(graph, inputs)
        self.graph, self.binding, self.options, self.inputs = graph, binding, options, inputs
        self.journal = Journal()
        self.outcome = Outcome()
        self._state: Any = None
        self._pauses: list[Interrupt] | None = None
        self._context = options.context(inputs) if inspect.isroutine(options.context) else options.context
        own_limit = merge_configs(graph.config, options.config).get("recursion_limit", MAX_STEPS)
        # LangChain's agents come with a limit near 10,000, which is no cap.
        self._max_steps = options.max_steps or (own_limit if own_limit < 9_000 else MAX_STEPS)

    def finish(self, on_event_loop: bool) -> dspy.Prediction:
        if on_event_loop:
            return wait_for_users(self.afinish())
        with self._isolated() as options:
            for payload in self._payloads():
                for mode, chunk in self.graph.stream(payload, **options):
                    self._read(mode, chunk)
        return self._prediction()

    async def afinish(self) -> dspy.Prediction:
        with self._isolated() as options:
            for payload in self._payloads():
                async for mode, chunk in self.graph.astream(payload, **options):
                    self._read(mode, chunk)
        return self._prediction()

    @contextmanager
    def _isolated(self) -> Iterator[dict[str, Any]]:
        config = merge_configs(
            self.options.config, {"configurable": {"thread_id": str(uuid.uuid4())}, "callbacks": [self.journal]}
        )
        config["recursion_limit"] = self._max_steps
        trace: list[Any] = []
        row = RunningRow(
            repr(self.inputs), self.options.real_tools, self.options.stand_ins, self.options.allow_effects, self.graph
        )
        failure: Exception | None = None
        with (
            dspy.context(trace=trace, caller_modules=[]),
            sandboxed(self.graph),
            context.using(row=row),
            watching_for_escapes(self.binding.catalog),
        ):
            scope = active.set(Scope(self.binding, journal=self.journal))
            parent_run = var_child_runnable_config.set(None)
            try:
                yield {
                    "config": config,
                    "context": self._context,
                    "stream_mode": ["values", "updates"],
                    "durability": "exit",
                }
            except GraphRecursionError as error:
                mend = "Give the graph an exit, or raise `max_steps`."
                failure = GraphRecursionError(f"The run passed the cap of {self._max_steps} steps. {mend}")
                raise failure from error
            except Exception as error:
                failure = error
                raise
            finally:
                var_child_runnable_config.reset(parent_run)
                active.reset(scope)
                self._close(trace, failure, row.tool_calls)

    def _close(self, trace: list[Any], failure: Exception | None, kit_tool_calls: list[ToolCall]) -> None:
        self.outcome = self.journal.outcome(trace, failure)
        self.outcome.context = self._context
        seen = {call.name for call in self.outcome.tool_calls}
        self.outcome.tool_calls += [call for call in kit_tool_calls if call.name not in seen]
        self.binding.catalog.visited.update(self.journal.nodes())
        row = hash(repr(self.inputs))
        for slot in self.journal.slots_in_order():
            slot.rows.add(row)
        if failure:
            attach(failure, self.outcome)

    def _payloads(self) -> Iterator[Any]:
        """The row's inputs, then the answer to each pause."""
        payload: Any = {name: _own_copy(value) for name, value in self.inputs.items()}
        for _ in range(self._max_steps):
            self._pauses = None
            yield payload
            if self._pauses is None:
                return
            payload = self._answer(self._pauses)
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

    def _prediction(self) -> dspy.Prediction:
        state = self._state
        if dataclasses.is_dataclass(state):
            state = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        values = dict(state) if isinstance(state, Mapping | BaseModel) else {"output": state}
        prediction = dspy.Prediction(_state_defaults(self.graph) | values)
        attach(prediction, self.outcome)
        return prediction


def _own_copy(value: Any) -> Any:
    """Nodes and reducers change lists and messages in place; the example must stay as it was."""
    return copy.deepcopy(value) if isinstance(value, list | dict | BaseModel) else value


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


def check_inputs(graph: Pregel, inputs: dict[str, Any]) -> None:
    """LangGraph drops an input that it does not know."""
    builder = getattr(graph, "builder", None)
    accepted = builder.schemas[builder.input_schema] if builder else {"__root__"}
    if "__root__" not in accepted and (unknown := [name for name in inputs if name not in accepted]):
        mend = f"Its state takes: {', '.join(accepted)}. Rename the column, or change `inputs`."
        raise Halt(KitError(f"The graph has no input named {unknown[0]!r}. {mend}"))
