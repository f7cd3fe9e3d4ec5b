"""A LangChain chat model as a DSPy model."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import dspy
from dspy import lm15
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig

from kit.models import failures, gateway
from kit.models.chat_prices import model_name, model_price, reply_cost, token_counts
from kit.models.identity import at_work, fingerprint, identity
from kit.models.prices import Price
from kit.private.dspy.calls import chat_messages
from kit.private.langchain.retries import without_retries
from kit.redaction import redact

# The DSPy call is the one that is traced and streamed. LangChain's callbacks would show it a second time.
_UNSEEN: RunnableConfig = {"callbacks": []}
# What each setting is called in the chat models that have it.
_FIELDS = {
    "temperature": ("temperature",),
    "max_tokens": ("max_tokens", "max_output_tokens", "num_predict", "max_new_tokens", "max_completion_tokens"),
    "top_p": ("top_p",),
    "top_k": ("top_k",),
    "seed": ("seed",),
}
_DSPY_ERRORS = {
    "overflow": lm15.ContextLengthError,
    "throttled": lm15.RateLimitError,
    "outage": lm15.ServerError,
    "content": lm15.InvalidRequestError,
    "invalid": lm15.InvalidRequestError,
}


def langchain_lm(runnable: Runnable[Any, Any], **settings: Any) -> dspy.LM:
    model, bound = (runnable.bound, runnable.kwargs) if isinstance(runnable, RunnableBinding) else (runnable, {})
    if not isinstance(model, BaseChatModel):
        raise failures.ModelSetupError(f"{type(model).__name__} is not a chat model. Pass the chat model inside it.")
    engine = ChatEngine(model, dict(bound))
    settings = {"cache": False if model.cache is False else None, **settings}
    return dspy.LM(engine.name, engine=engine, async_engine=_AsyncEngine(engine), **settings)


class ChatEngine:
    def __init__(self, model: BaseChatModel, bound: dict[str, Any]) -> None:
        self.model, self.bound, self.name = model, bound, model_name(model, **bound)

    @property
    def cache_identity(self) -> str | None:
        name = identity(self.model)
        return name and fingerprint([name, self.bound])

    @property
    def default_temperature(self) -> float:
        temperature = self.bound.get("temperature", getattr(self.model, "temperature", None))
        return 1 if temperature is None else temperature

    def list_price(self) -> Price | None:
        return model_price(self.model, self.name)

    def configured(self, settings: Mapping[str, Any]) -> tuple[BaseChatModel, dict[str, Any]]:
        """The model and its options, with each setting under the model's name for it, or left out if it has none."""
        given = {name: settings[name] for name in _FIELDS if settings.get(name) is not None}
        fields = type(self.model).model_fields
        if "temperature" not in fields:  # A model with no settings of its own reads them from the call.
            return self.model, self.bound | given
        changes = {field: value for name, value in given.items() for field in _FIELDS[name] if field in fields}
        if "max_tokens" in changes and _is_another_server(self.model):
            body = {**(vars(self.model)["extra_body"] or {}), "max_tokens": changes["max_tokens"]}
            changes |= {"max_tokens": None, "extra_body": body}
        bound = {name: value for name, value in self.bound.items() if name not in {*given, *changes}}
        return self.model.model_copy(update=changes) if changes else self.model, bound

    @contextmanager
    def calling(self, request: lm15.Request) -> Iterator[tuple[BaseChatModel, dict[str, Any]]]:
        """Only what was set on the DSPy side is passed, so that the chat model's own settings stand."""
        if request.tools:
            raise lm15.UnsupportedFeatureError("Native tools do not pass through a LangChain model. Use dspy.ReAct.")
        model, options = self.configured({name: getattr(request.config, name) for name in _FIELDS})
        if (exchange := gateway.being_sent()) and exchange.managed:
            model, _ = without_retries(model)
        with _as_dspy_errors(self.name), at_work(self.model):
            yield model, options | ({"stop": list(request.config.stop)} if request.config.stop else {})

    def complete(self, request: lm15.Request) -> lm15.Response:
        with self.calling(request) as (model, options):
            return self.response(request, _first(model.generate([_messages(request)], callbacks=[], **options)))

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        yield lm15.StreamStartEvent(model=request.model)
        reply: Any = None
        with self.calling(request) as (model, options):
            for chunk in model.stream(chat_messages(request), _UNSEEN, **options):
                reply = chunk if reply is None else reply + chunk
                yield lm15.StreamDeltaEvent(lm15.TextDelta(str(chunk.text)))
        yield self.end(request, reply)

    def response(self, request: lm15.Request, reply: AIMessage) -> lm15.Response:
        message = lm15.Message.assistant([lm15.TextPart(str(reply.text))])
        usage, data = token_counts(reply.usage_metadata or {}), {"dollars": reply_cost(self.model, self.name, reply)}
        return lm15.Response(None, request.model, message, _finish_reason(reply), usage, provider_data=data)

    def end(self, request: lm15.Request, reply: AIMessage) -> Any:
        response = self.response(request, reply)
        return lm15.StreamEndEvent(response.finish_reason, response.usage, provider_data=response.provider_data)

    def __deepcopy__(self, memo: object) -> ChatEngine:
        return self  # optimizers copy their models, and an HTTP client cannot be copied


class _AsyncEngine:
    def __init__(self, engine: ChatEngine) -> None:
        self.engine = engine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        with self.engine.calling(request) as (model, options):
            result = await model.agenerate([_messages(request)], callbacks=[], **options)
            return self.engine.response(request, _first(result))

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        yield lm15.StreamStartEvent(model=request.model)
        reply: Any = None
        with self.engine.calling(request) as (model, options):
            async for chunk in model.astream(chat_messages(request), _UNSEEN, **options):
                reply = chunk if reply is None else reply + chunk
                yield lm15.StreamDeltaEvent(lm15.TextDelta(str(chunk.text)))
        yield self.engine.end(request, reply)


def _messages(request: lm15.Request) -> list[BaseMessage]:
    return convert_to_messages(chat_messages(request))


def _first(result: LLMResult) -> Any:
    if not (choices := result.generations[0]):
        raise lm15.ServerError("The response holds no reply.")
    return choices[0].message  # type: ignore[union-attr]


def _is_another_server(model: BaseChatModel) -> bool:
    """ChatOpenAI sends OpenAI's new name for `max_tokens`, which servers such as Ollama ignore."""
    host = urlsplit(vars(model).get("openai_api_base") or "").hostname
    return bool(host and not host.endswith((".openai.com", ".azure.com")))


@contextmanager
def _as_dspy_errors(model: str) -> Iterator[None]:
    """Let DSPy retry an outage, and shorten an agent's history when it overflows."""
    try:
        yield
    except Exception as error:
        failures.blame(error, model)
        cause = failures.cause_of(error)
        if cause == "fatal":
            raise failures.ModelSetupError(f"{model} cannot be used: {redact(str(error))}") from error
        if kind := _DSPY_ERRORS.get(cause):
            raise kind(str(error), retry_after=failures.retry_after(error)) from error
        raise


def _finish_reason(reply: AIMessage) -> Any:
    keys = ("finish_reason", "stop_reason", "stopReason", "done_reason")
    reasons = {str(reply.response_metadata.get(key)).lower() for key in keys}
    return "error" if "error" in reasons else "length" if reasons & {"length", "max_tokens"} else "stop"
