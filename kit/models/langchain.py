"""A LangChain chat model as a DSPy model."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import dspy
from dspy import lm15
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig

from kit.models import failures
from kit.models.identity import digest
from kit.models.prices import Price
from kit.private.dspy.calls import chat_messages
from kit.private.langchain.exchange import model_identity, model_name, model_price
from kit.redaction import redact

# The DSPy call is the one that is traced and streamed. LangChain's callbacks would show it a second time.
_UNSEEN: RunnableConfig = {"callbacks": []}
_SAMPLING = ("temperature", "max_tokens", "top_p", "top_k", "seed")


def langchain_lm(runnable: Runnable[Any, Any], **settings: Any) -> dspy.LM:
    model, bound = (runnable.bound, runnable.kwargs) if isinstance(runnable, RunnableBinding) else (runnable, {})
    if not isinstance(model, BaseChatModel):
        raise failures.ModelSetupError(f"{type(model).__name__} is not a chat model. Pass the chat model inside it.")
    identity = model_identity(model)
    engine = _Engine(runnable, model, model_name(model, **bound), digest([identity, bound]))
    settings = {"cache": identity is not None and model.cache is not False, **settings}
    return dspy.LM(engine.name, engine=engine, async_engine=_AsyncEngine(engine), **settings)


class _Engine:
    def __init__(self, runnable: Runnable[Any, Any], model: BaseChatModel, name: str, identity: str) -> None:
        self.runnable, self.model, self.name, self.cache_identity = runnable, model, name, identity

    @property
    def price(self) -> Price | None:
        return model_price(self.model, self.name)

    def complete(self, request: lm15.Request) -> lm15.Response:
        with _as_dspy_errors(self.name):
            return _response(request, self.runnable.invoke(chat_messages(request), _UNSEEN, **_options(request)))

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        yield lm15.StreamStartEvent(model=request.model)
        reply: Any = None
        with _as_dspy_errors(self.name):
            for chunk in self.runnable.stream(chat_messages(request), _UNSEEN, **_options(request)):
                reply = chunk if reply is None else reply + chunk
                yield lm15.StreamDeltaEvent(lm15.TextDelta(str(chunk.text)))
        yield lm15.StreamEndEvent(_finish_reason(reply), _usage(reply))

    def __deepcopy__(self, memo: object) -> "_Engine":
        return self  # optimizers copy their models, and an HTTP client cannot be copied


class _AsyncEngine:
    def __init__(self, engine: _Engine) -> None:
        self.engine = engine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        with _as_dspy_errors(self.engine.name):
            reply = await self.engine.runnable.ainvoke(chat_messages(request), _UNSEEN, **_options(request))
        return _response(request, reply)

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        yield lm15.StreamStartEvent(model=request.model)
        reply: Any = None
        with _as_dspy_errors(self.engine.name):
            async for chunk in self.engine.runnable.astream(chat_messages(request), _UNSEEN, **_options(request)):
                reply = chunk if reply is None else reply + chunk
                yield lm15.StreamDeltaEvent(lm15.TextDelta(str(chunk.text)))
        yield lm15.StreamEndEvent(_finish_reason(reply), _usage(reply))


def _options(request: lm15.Request) -> dict[str, Any]:
    """Only what was set on the DSPy side, so that the chat model's own settings stand."""
    if request.tools:
        raise lm15.UnsupportedFeatureError("Native tools do not pass through a LangChain model. Use dspy.ReAct.")
    options = {name: getattr(request.config, name) for name in _SAMPLING} | {"stop": list(request.config.stop) or None}
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def _as_dspy_errors(model: str) -> Iterator[None]:
    """Let DSPy retry an outage, and shorten an agent's history when it overflows."""
    try:
        yield
    except ContextOverflowError as error:
        raise lm15.ContextLengthError(str(error)) from error
    except Exception as error:
        failures.blame(error, model)
        kind = failures.classify(error)
        if kind == "outage":
            raise lm15.TransportError(str(error)) from error
        if kind == "fatal":
            raise failures.ModelSetupError(f"{model} cannot be used: {redact(str(error))}") from error
        raise


def _response(request: lm15.Request, reply: AIMessage) -> lm15.Response:
    message = lm15.Message.assistant([lm15.TextPart(str(reply.text))])
    return lm15.Response(None, request.model, message, _finish_reason(reply), _usage(reply))


def _finish_reason(reply: AIMessage) -> Any:
    reasons = {str(reply.response_metadata.get(key)).lower() for key in ("finish_reason", "stop_reason", "done_reason")}
    return "length" if reasons & {"length", "max_tokens"} else "stop"


def _usage(reply: AIMessage) -> lm15.Usage:
    usage: Any = reply.usage_metadata or {}
    return lm15.Usage(input_tokens=usage.get("input_tokens"), output_tokens=usage.get("output_tokens"))
