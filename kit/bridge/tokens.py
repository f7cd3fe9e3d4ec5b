"""Passing a DSPy module's tokens to LangGraph's custom stream."""

from collections.abc import Callable
from typing import Any

import dspy
from dspy.streaming import StreamListener, StreamResponse

from kit.private.langgraph.node_path import current_node

Writer = Callable[[Any], None]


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
        self._writer, self._node = writer, current_node()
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

    def _send(self, field: str, token: Any) -> None:
        self._streamed.add(field)
        self._writer({"node": self._node, "field": field, "token": str(token)})
