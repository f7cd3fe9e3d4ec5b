"""The request that a model would be sent, found by making the call as far as the model and stopping there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import dspy
from dspy import lm15
from dspy.utils.callback import BaseCallback

from kit import context, tracking
from kit.bridge.chat_site import ChatCall
from kit.bridge.tuning import Tuning
from kit.errors import Halt, KitError
from kit.models.replacing import request_to
from kit.private.dspy.adapters import adapter_for


class Asked(NamedTuple):
    request: lm15.Request
    adapter: Any = None  # For a predictor: what formatted it, and the signature as that had it.
    signature: Any = None

    def reply(self, outputs: dict[str, Any]) -> str:
        """DSPy may have renamed a field on the way, as it does `reasoning`."""
        fields = self.signature.output_fields
        renamed = zip((f for f in fields if f not in outputs), (f for f in outputs if f not in fields), strict=False)
        values = outputs | {new: outputs[old] for new, old in renamed}
        return self.adapter.format_assistant_message_content(self.signature, values)


class _Formatting(BaseCallback):
    last: tuple[Any, ...] = ()

    def on_adapter_format_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self.last = instance, inputs["signature"]


class _Reached(KitError):
    def __init__(self, request: lm15.Request) -> None:
        super().__init__("The call was stopped before the model, to read its request.")
        self.request = request


class _Engine:
    def __init__(self, lm: dspy.BaseLM) -> None:
        for name in ("supports_function_calling", "supports_response_schema", "supports_reasoning", "supported_params"):
            setattr(self, name, getattr(lm, name))

    def complete(self, request: lm15.Request) -> Any:
        raise Halt(_Reached(request))  # No node catches a halt.

    stream = complete


class Requests:
    """Those to `lm`. No call is sent, counted or traced."""

    def __init__(self, lm: dspy.BaseLM) -> None:
        self.lm = lm
        self._stopper = dspy.LM(lm.model, engine=_Engine(lm), async_engine=_AsyncEngine(lm), cache=False, num_retries=0)
        self._stopper.kit_adapter = adapter_for(lm)

    def first_in(self, work: Callable[[], object]) -> Asked | None:
        quiet: Any = {"budgets": (), "meters": (), "placement": None, "row_gate": None}
        formatting = _Formatting()
        try:
            with context.using(lm=self._stopper, **quiet), dspy.context(callbacks=[formatting]), tracking.untraced():
                work()
        except Halt as halt:
            if isinstance(halt.error, _Reached):
                return Asked(halt.error.request, *formatting.last)
            raise
        return None

    def in_place_of(self, call: Any, site: Any, tuning: Tuning) -> Asked | None:
        """For a call that another model answered, perhaps with other demos."""
        if isinstance(call, ChatCall):
            messages = site.addition(tuning, call.tools, True).added_to(call.messages, site.system_varies)
            return Asked(request_to(self.lm, call.model, messages, call.options))
        signature = call.signature.with_instructions(tuning.instructions) if tuning.instructions else call.signature
        demos = call.demos if site.keeps_demos else site.own_demos if tuning.demos is None else tuning.demos
        return self.first_in(lambda: dspy.Predict(signature)(**call.inputs, demos=demos))


class _AsyncEngine(_Engine):
    async def complete(self, request: lm15.Request) -> Any:
        super().complete(request)

    async def stream(self, request: lm15.Request) -> Any:
        yield super().complete(request)
