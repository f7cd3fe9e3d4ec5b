"""How a call's ending shows on its span: an error, a pause or a stop, and what a model call cost."""

import asyncio
import json

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from kit.models.usage import Call
from kit.tracking.spans import COST, OUTPUTS, TOKENS, Span


def record_exception(span: Span, error: BaseException) -> None:
    """LangGraph pauses and jumps by raising, and Python stops a stream or task that way. None of these is a failure."""
    # The kit's tools carry a pause past ReAct's `except Exception` inside a BaseException.
    signal = error if isinstance(error, Exception) else getattr(error, "error", error)
    if isinstance(signal, GraphInterrupt):
        span.set(OUTPUTS, {"__interrupt__": signal.args[0]})
        span.trace.info.tags["kit.paused"] = "true"
    elif isinstance(signal, GraphBubbleUp):
        span.set(OUTPUTS, signal.args[0] if signal.args else None)
    elif isinstance(error, GeneratorExit | asyncio.CancelledError):
        span.set("kit.stopped", True)
    else:
        span.fail(error)


def record_usage(span: Span, call: Call) -> None:
    """A trace's totals are what was billed, so a reply from the cache keeps its figures under another name."""
    tokens: dict[str, float] = {}
    if call.input_tokens is not None and call.output_tokens is not None:
        tokens = {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
        tokens["total_tokens"] = call.input_tokens + call.output_tokens
    cost = {} if call.dollars is None else {"total_cost": call.dollars}
    if call.dollars is not None and call.input_dollars is not None:
        cost |= {"input_cost": call.input_dollars, "output_cost": call.dollars - call.input_dollars}
    figures = {"kit.replayed": tokens | cost} if call.replayed else {TOKENS: tokens, COST: cost}
    for key, amounts in figures.items():
        if amounts or call.replayed:
            # A request for several samples is reported as a call for each.
            earlier = json.loads(span.attributes.get(key, "{}"))
            span.set(key, {name: amount + earlier.get(name, 0) for name, amount in amounts.items()})
