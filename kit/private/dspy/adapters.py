"""Lets a model bring its own prompt format."""

import importlib
from functools import wraps
from typing import Any

import dspy
from dspy.adapters.utils import format_field_value as format_field_value
from dspy.adapters.utils import format_tool_calls as format_tool_calls
from dspy.adapters.utils import serialize_for_json as serialize_for_json
from dspy.clients.call_result import attributes
from dspy.clients.engines.streaming import EngineChunk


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
    return dspy.settings.adapter or _own_adapter(lm) or dspy.XMLAdapter(use_native_function_calling=True)


def _own_adapter(lm: dspy.BaseLM | None) -> dspy.Adapter | None:
    return getattr(lm, "kit_adapter", None) or getattr(getattr(lm, "engine", None), "kit_adapter", None)


class _AdapterOfTheModel(dspy.XMLAdapter):
    """Stands for the default adapter where DSPy picks it before it knows the model."""

    def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        with dspy.context(adapter=None):
            return adapter_for(lm)(lm, *args, **kwargs)


def choose_adapter_by_model() -> None:
    predict: Any = importlib.import_module("dspy.predict.predict")
    refine: Any = importlib.import_module("dspy.predict.refine")
    listener: Any = importlib.import_module("dspy.streaming.streaming_listener")
    resolve_adapter, get_adapter = predict.resolve_adapter, listener._get_adapter

    @wraps(resolve_adapter)
    def resolve_by_model(lm: dspy.BaseLM, adapter: dspy.Adapter, *args: Any) -> dspy.Adapter:
        return resolve_adapter(lm, dspy.settings.adapter or _own_adapter(lm) or adapter, *args)

    @wraps(get_adapter)
    def adapter_of_stream() -> dspy.Adapter:
        adapter = get_adapter()
        return dspy.XMLAdapter() if getattr(adapter, "streams_as_xml", False) else adapter

    predict.resolve_adapter = resolve_by_model
    refine._get_adapter = wraps(refine._get_adapter)(lambda: dspy.settings.adapter or _AdapterOfTheModel())
    listener._get_adapter = adapter_of_stream
