"""Spans for LangGraph's graphs and nodes, and for LangChain's models, tools and retrievers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, Generation, LLMResult
from langchain_core.tracers.base import BaseTracer
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import START, TAG_HIDDEN

from kit.models.meter import observe
from kit.models.usage import Call
from kit.tracking.documents import SESSION
from kit.tracking.outcomes import record_exception, record_usage
from kit.tracking.recorder import Recorder
from kit.tracking.spans import INPUTS, MESSAGE_FORMAT, MODEL, OUTPUTS, PROVIDER, TOKENS, Span

# Every node is handed the whole state, so a long run would store its history once a step.
MOST_STATE_CHARACTERS = 4_000_000
STATE_LEFT_OUT = "[left out: this trace holds enough copies of the state; see the earlier steps' outputs]"

# `model.stream()` hides its run from the meter. Its span is the next to end in the context where it was counted.
_streamed: ContextVar[list[Call] | None] = ContextVar("kit_streamed_call", default=None)


@BaseTracer.register  # LangGraph applies a node's `TracePolicy` only to tracers.
class LangChainSpans(BaseCallbackHandler):
    """Keeps no span in the context, since a run may start and end in different tasks, or inside a generator."""

    run_inline = True

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._runs = recorder.langchain_runs
        self._hidden: set[UUID] = set()

    def on_chain_start(self, serialized: dict[str, Any] | None, inputs: Any, **run: Any) -> None:
        if _is_hidden(run) and (parent := self._runs.get(run["parent_run_id"])):
            self._runs[run["run_id"]] = parent
            self._hidden.add(run["run_id"])
        elif span := self._start(serialized, "CHAIN", run):
            _set_state(span, inputs)
            _describe(span, run.get("metadata") or {}, outermost=not run.get("parent_run_id"))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        # A streamed step learns its whole input only at its end.
        if run.get("inputs") is not None and run_id not in self._hidden and (span := self._runs.get(run_id)):
            _set_state(span, run["inputs"])
        self._end(run_id, outputs)

    def on_chat_model_start(self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **run: Any) -> None:
        if span := self._start(serialized, "CHAT_MODEL", run):
            span.set(INPUTS, {"messages": [_message(message) for message in messages[0]]})
            span.set(MESSAGE_FORMAT, "openai")
            _describe_model(span, run)

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], **run: Any) -> None:
        if span := self._start(serialized, "LLM", run):
            span.set(INPUTS, prompts)
            _describe_model(span, run)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **run: Any) -> None:
        if run_id in self._runs:
            replies = [_reply(generation) for generations in response.generations for generation in generations]
            self._end(run_id, {"choices": [{"message": reply} for reply in replies]})

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **run: Any) -> None:
        if span := self._start(serialized, "TOOL", run):
            span.set(INPUTS, input_str if run.get("inputs") is None else run["inputs"])

    def on_tool_end(self, output: Any, *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, output)

    def on_retriever_start(self, serialized: dict[str, Any], query: str, **run: Any) -> None:
        if span := self._start(serialized, "RETRIEVER", run):
            span.set(INPUTS, query)

    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **run: Any) -> None:
        self._end(run_id, documents)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if span := self._take(run_id):
            record_exception(span, error)
            self._recorder.end(span)

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error

    def on_call(self, call: Call) -> None:
        if not call.id:
            _streamed.set([call])
        elif span := self._runs.get(UUID(call.id)):
            record_usage(span, call)

    def _start(self, serialized: dict[str, Any] | None, kind: str, run: dict[str, Any]) -> Span | None:
        described = serialized or {}
        name = run.get("name") or described.get("name") or described.get("id", [kind.lower()])[-1]
        if span := self._recorder.start(name, kind, self._recorder.innermost(run.get("parent_run_id"))):
            self._runs[run["run_id"]] = span
        return span

    def _take(self, run_id: UUID) -> Span | None:
        span = self._runs.pop(run_id, None)
        if run_id in self._hidden:
            self._hidden.discard(run_id)
            return None
        if span and span.kind == "CHAT_MODEL" and (calls := _streamed.get()):
            call = calls.pop()
            if TOKENS not in span.attributes:
                record_usage(span, call)
        return span

    def _end(self, run_id: UUID, outputs: Any) -> None:
        if span := self._take(run_id):
            span.set(OUTPUTS, outputs)
            self._recorder.end(span)


def _is_hidden(run: dict[str, Any]) -> bool:
    # A router at the entry inherits the tag from LangGraph's own start node.
    is_entry_router = (run.get("metadata") or {}).get("langgraph_node") == START != run.get("name")
    return TAG_HIDDEN in (run.get("tags") or ()) and not is_entry_router


def _set_state(span: Span, state: Any) -> None:
    span.set(INPUTS, state if span.trace.state_size < MOST_STATE_CHARACTERS else STATE_LEFT_OUT)
    span.trace.state_size += len(span.attributes[INPUTS])


def _describe(span: Span, metadata: dict[str, Any], outermost: bool) -> None:
    if metadata.get("langgraph_node") == span.name:
        span.set("metadata", {key: metadata.get(key) for key in ("langgraph_node", "langgraph_step")})
    if not outermost:
        return
    span.set("metadata", metadata)
    info = span.trace.info
    if "kit_program" in metadata:
        info.tags["kit.program"] = str(metadata["kit_program"])
    # A row's thread is thrown away, and would only crowd the list of sessions.
    if metadata.get("thread_id") is not None and not span.trace.is_row:
        info.trace_metadata.setdefault(SESSION, str(metadata["thread_id"]))


def _describe_model(span: Span, run: dict[str, Any]) -> None:
    settings, metadata = dict(run.get("invocation_params") or {}), run.get("metadata") or {}
    if tools := settings.pop("tools", None):
        span.set("mlflow.chat.tools", tools)
    span.set("settings", {name: value for name, value in settings.items() if "headers" not in name})
    for key, value in ((MODEL, metadata.get("ls_model_name")), (PROVIDER, metadata.get("ls_provider"))):
        if value:
            span.set(key, value)


def _message(message: BaseMessage) -> Any:
    try:
        return convert_to_openai_messages(message)
    except ValueError:  # A content block that has no OpenAI form.
        return message


def _reply(generation: Generation) -> Any:
    if isinstance(generation, ChatGeneration):
        return _message(generation.message)
    return {"role": "assistant", "content": generation.text}


class _Switch:
    """Stands where LangChain expects a context variable, so that the handler is on for every thread at once."""

    handler: LangChainSpans | None = None

    def get(self) -> LangChainSpans | None:
        return self.handler


@cache
def _switch() -> _Switch:
    switch: Any = _Switch()
    register_configure_hook(switch, inheritable=True)
    return switch


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    handler = _switch().handler = LangChainSpans(recorder)
    unsubscribe = observe(handler.on_call)
    try:
        yield
    finally:
        unsubscribe()
        _switch().handler = None
