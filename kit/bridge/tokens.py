"""Passing a DSPy module's tokens to LangGraph's streams."""

from collections.abc import Callable
from typing import Any

import dspy
from dspy.streaming import StreamListener, StreamResponse
from langchain_core.callbacks import CallbackManager
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig

from kit.private.langgraph.graphs import custom_stream_writer, message_streamers
from kit.private.langgraph.node_path import current_node


class Writer:
    """Under `stream_mode="messages"`, each field that `is_shown` streams as a chat model's reply would."""

    def __init__(self, config: RunnableConfig, is_shown: Callable[[str], bool]) -> None:
        self._config, self._is_shown = config, is_shown
        self._custom, self._handlers = custom_stream_writer(), message_streamers(config)
        self._replies: dict[str, tuple[Any, list[str]]] = {}

    def __bool__(self) -> bool:
        return bool(self._custom or self._handlers)

    def send(self, field: str, token: str) -> None:
        if self._custom:
            self._custom({"node": current_node(), "field": field, "token": token})
        if self._handlers and self._is_shown(field):
            run, tokens = self._replies.get(field) or self._replies.setdefault(field, (self._start(field), []))
            tokens.append(token)
            run.on_llm_new_token(
                token, chunk=ChatGenerationChunk(message=AIMessageChunk(content=token, id=str(run.run_id)))
            )

    def end(self) -> None:
        for run, tokens in self._replies.values():
            reply = AIMessage("".join(tokens), id=str(run.run_id))
            run.on_llm_end(LLMResult(generations=[[ChatGeneration(message=reply)]]))

    def _start(self, field: str) -> Any:
        # Only the stream's own handlers are told, or a trace would show the call twice.
        metadata, tags = {**self._config["metadata"], "field": field}, self._config.get("tags")
        manager = CallbackManager(self._handlers, metadata=metadata, tags=tags)
        return manager.on_chat_model_start({}, [[]])[0]


def stream_call(module: dspy.Module, inputs: dict[str, Any], writer: Writer) -> dspy.Prediction:
    relay = _Relay(module, writer)
    try:
        for item in dspy.streamify(module, stream_listeners=relay.listeners, async_streaming=False)(**inputs):
            relay.take(item)
    except dspy.LMUnsupportedFeatureError:  # A model that cannot stream still answers.
        relay.take(module(**inputs))
    return relay.prediction


async def astream_call(module: dspy.Module, inputs: dict[str, Any], writer: Writer) -> dspy.Prediction:
    relay = _Relay(module, writer)
    try:
        async for item in dspy.streamify(module, stream_listeners=relay.listeners, is_async_program=True)(**inputs):
            relay.take(item)
    except dspy.LMUnsupportedFeatureError:
        relay.take(await module.acall(**inputs))
    return relay.prediction


class _Relay:
    """Listeners hold the state of one call, so each call gets its own."""

    def __init__(self, module: dspy.Module, writer: Writer) -> None:
        self.listeners = [
            StreamListener(field, predict=predictor, predict_name=name, allow_reuse=True)
            for name, predictor in module.named_sub_modules(dspy.Predict)
            for field, info in predictor.signature.output_fields.items()
            if info.annotation in (str, dspy.Reasoning)
        ]
        self.prediction: Any = None
        self._writer = writer
        self._streamed: set[str] = set()

    def take(self, item: Any) -> None:
        if isinstance(item, StreamResponse) and item.chunk:
            self._send(item.signature_field_name, item.chunk)
        elif isinstance(item, dspy.Prediction):
            self.prediction = item
            # A cached reply, a typed field or the winner of BestOfN arrives whole.
            for field, value in item.items():
                if field not in self._streamed and isinstance(value, str | dspy.Reasoning | int | float):
                    self._send(field, value)
            self._writer.end()

    def _send(self, field: str, token: Any) -> None:
        self._streamed.add(field)
        self._writer.send(field, str(token))
