"""Lets a model bring its own prompt format."""

import importlib
from typing import Any

import dspy
from dspy.adapters.utils import format_field_value as format_field_value
from dspy.adapters.utils import serialize_for_json as serialize_for_json
from dspy.clients.call_result import attributes
from dspy.clients.engines.streaming import EngineChunk

from kit import context
from kit.private.dspy.providers import IS_3_4, engine_of
from kit.private.patching import patch

_DefaultAdapter: Any = dspy.ChatAdapter if IS_3_4 else dspy.XMLAdapter
# What comes before and after a field, and after the last, in the default adapter's replies.
FIELD_MARKS = ("[[ ## {} ## ]]\n", "", "[[ ## completed ## ]]") if IS_3_4 else ("<{}>\n", "\n</{}>\n\n", "")


class SchemaAdapter(dspy.Adapter):
    """An adapter that sends the schema of its reply with every request."""

    def reply_schema(self, signature: Any, inputs: dict[str, Any], tool_choice: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _call_preprocess(self, lm: Any, lm_kwargs: dict[str, Any], signature: Any, inputs: dict[str, Any]) -> Any:
        tool_choice = lm_kwargs.get("tool_choice")
        signature = super()._call_preprocess(lm, lm_kwargs, signature, inputs)
        schema = self.reply_schema(signature, inputs, tool_choice)
        lm_kwargs["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        return signature


def read_chunk(message: object) -> tuple[str, str | None] | None:
    """The text and finish reason of a streamed chunk; None for the other messages on a stream."""
    if not isinstance(message, EngineChunk):
        return None
    return message.choices[0].delta.content or "", message.choices[0].finish_reason


def rewrite_chunk(chunk: EngineChunk, text: str, finish_reason: str | None) -> EngineChunk:
    choice = {"index": 0, "delta": {"content": text or None}, "finish_reason": finish_reason}
    return EngineChunk(chunk, choices=[attributes(choice)])


def adapter_for(lm: dspy.BaseLM | None) -> dspy.Adapter:
    """The adapter that formats this model's prompts: the one the user set, else the model's own, else DSPy's."""
    return _chosen_adapter(lm) or _DefaultAdapter(use_native_function_calling=not IS_3_4)


def _chosen_adapter(lm: dspy.BaseLM | None) -> dspy.Adapter | None:
    if dspy.settings.adapter and type(dspy.settings.adapter) is not _AdapterOfTheModel:
        return dspy.settings.adapter
    return getattr(lm, "kit_adapter", None) or getattr(engine_of(lm), "kit_adapter", None)


class _AdapterOfTheModel(_DefaultAdapter):
    """Stands for the default adapter where DSPy picks it before it knows the model."""

    def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        with dspy.context(adapter=None):
            return adapter_for(lm)(lm, *args, **kwargs)


def choose_adapter_by_model() -> None:
    @patch(importlib.import_module("dspy.predict.predict"), "resolve_adapter", takes=["lm", "adapter"])
    def resolve_by_model(resolve: Any, lm: dspy.BaseLM, adapter: dspy.Adapter, *args: Any) -> dspy.Adapter:
        answering = context.current().answering(lm)
        is_default = not dspy.settings.adapter and not _chosen_adapter(answering)
        return resolve(lm, adapter if is_default else adapter_for(answering), *args)

    @patch(dspy.Refine, "forward")
    def refine_by_model(forward: Any, module: dspy.Refine, /, **inputs: Any) -> Any:
        with dspy.context(adapter=dspy.settings.adapter or _AdapterOfTheModel()):
            return forward(module, **inputs)

    @patch(dspy.streaming.StreamListener, "receive", takes=["chunk"])
    def receive_as_default(receive: Any, listener: Any, chunk: Any) -> Any:
        if not isinstance(dspy.settings.adapter, SchemaAdapter):
            return receive(listener, chunk)
        with dspy.context(adapter=None):  # A listener refuses any adapter but DSPy's own.
            return receive(listener, chunk)
