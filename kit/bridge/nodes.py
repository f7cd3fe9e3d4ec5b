"""A DSPy module as a LangGraph node."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import dspy
from langchain_core.runnables import Runnable
from langgraph.config import get_config

from kit.bridge.tokens import Writer, astream_call, stream_call
from kit.errors import KitError
from kit.private.langgraph.graphs import state_keys, sync_and_async
from kit.private.langgraph.node_path import current_node
from kit.values import signature_of

Names = str | Sequence[str] | Mapping[str, str] | None
_ABSENT = object()


class MappingError(KitError):
    """A node's fields do not line up with the state."""


def node(module: dspy.Module, *, inputs: Names = None, outputs: Names = None) -> Runnable[Any, Any]:
    """A node that calls `module` with values from the state and writes its outputs back.

    By default fields and state keys match by name. A list picks the fields; a mapping goes from field to state key.
    Under `stream_mode="custom"` it sends `{"node", "field", "token"}` for each piece of text, and under
    `stream_mode="messages"` the fields that it writes stream as replies.
    """
    if not isinstance(module, dspy.Module):
        raise MappingError(f"kit.node takes an instance of a DSPy module, such as dspy.Predict(...), not {module!r}.")
    fields = _Fields(module, inputs, outputs)

    def call(state: Any) -> dict[str, Any]:
        values, writer = fields.read(state), Writer(_config(), fields.is_written)
        return fields.write(stream_call(module, values, writer) if writer else module(**values))

    async def acall(state: Any) -> dict[str, Any]:
        if not hasattr(module, "aforward"):
            return await asyncio.to_thread(call, state)
        values, writer = fields.read(state), Writer(_config(), fields.is_written)
        return fields.write(await (astream_call(module, values, writer) if writer else module.acall(**values)))

    return sync_and_async(call, acall, type(module).__name__)


class _Fields:
    def __init__(self, module: dspy.Module, inputs: Names, outputs: Names) -> None:
        self.owner = type(module).__name__
        required, known_outputs = _declared(module)
        if inputs is None and required is None:
            raise MappingError(f"{self.owner} does not declare its inputs. Name them: kit.node(..., inputs=[...]).")
        self.inputs = _pairs(list(required or ()) if inputs is None else inputs)
        self.optional = {name for name, needed in (required or {}).items() if not needed} if inputs is None else set()
        self.outputs = None if outputs is None else _pairs(outputs)
        self._check("input", self.inputs, required)
        self._check("output", self.outputs or {}, known_outputs)
        if unfed := [name for name, needed in (required or {}).items() if needed and name not in self.inputs]:
            raise MappingError(f"{self.owner} needs the input {unfed[0]!r}. Add it to `inputs`.")

    def _check(self, kind: str, given: Mapping[str, str], known: Any) -> None:
        if known is not None and (unknown := [name for name in given if name not in known]):
            mend = f"It has: {', '.join(known)}. A mapping goes from field to state key."
            raise MappingError(f"{self.owner} has no {kind} {unknown[0]!r}. {mend}")

    def read(self, state: Any) -> dict[str, Any]:
        values = {}
        for name, key in self.inputs.items():
            value = state.get(key, _ABSENT) if isinstance(state, Mapping) else getattr(state, key, _ABSENT)
            if value is not _ABSENT:
                values[name] = value
            elif name not in self.optional:
                mend = f"Set it earlier, or map the field: inputs={{{name!r}: 'another_key'}}."
                raise MappingError(f"Node {current_node()!r} reads {key!r}, which the state does not hold. {mend}")
        return values

    def is_written(self, field: str) -> bool:
        keys = state_keys(_config()) if self.outputs is None else self.outputs
        return field != "reasoning" if keys is None else field in keys

    def write(self, prediction: Any) -> dict[str, Any]:
        if not isinstance(prediction, dspy.Example | Mapping):
            raise MappingError(f"{self.owner} returned {type(prediction).__name__}. Return a dspy.Prediction.")
        produced = list(prediction.keys())
        self._check("output", self.outputs or {}, produced)
        keys = state_keys(_config())
        pairs = self.outputs
        if pairs is None:  # Outputs with no key of their name, such as `reasoning`, are left out.
            pairs = {name: name for name in produced if keys is None or name in keys} or _pairs(produced[-1:])
        if keys is not None and (lost := [key for key in pairs.values() if key not in keys]):
            mend = "Add it to the state, or map the field: outputs={'field': 'state_key'}."
            raise MappingError(f"Node {current_node()!r} writes {lost[0]!r}, which the state does not have. {mend}")
        return {key: _storable(prediction[name]) for name, key in pairs.items()}


def _config() -> Any:
    try:
        return get_config()
    except RuntimeError:
        return {}


def _storable(value: Any) -> Any:
    return str(value) if isinstance(value, dspy.Reasoning) else value


def _pairs(names: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(names, Mapping):
        return dict(names)
    return {name: name for name in ([names] if isinstance(names, str) else names)}


def _declared(module: Any) -> tuple[dict[str, bool] | None, list[str] | None]:
    """Whether each input is required, and the outputs; None for what the module does not say."""
    if isinstance(module, dspy.BestOfN | dspy.Refine):
        return _declared(module.module)
    if isinstance(module, dspy.ChainOfThought):
        return _declared(module.predict)
    method = getattr(type(module), "forward", None) or getattr(type(module), "aforward", None)
    parameters = list(signature_of(method).parameters.values())[1:] if method else []
    if method and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return {parameter.name: parameter.default is parameter.empty for parameter in parameters}, None
    signature: Any = getattr(module, "signature", None)
    if not isinstance(signature, dspy.SignatureMeta):
        return None, None
    required = {name: field.is_required() for name, field in signature.input_fields.items()}
    if isinstance(module, dspy.ReAct):
        return required, [*signature.output_fields, "history", "termination_reason"]
    return required, list(signature.output_fields) if isinstance(module, dspy.Predict) else None
