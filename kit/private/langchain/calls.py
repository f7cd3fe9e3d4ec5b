"""Hooks on the calls of LangChain's chat models, and the private names behind them."""

from collections.abc import Callable
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.load import dumps
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from kit.errors import Halt
from kit.private.patching import patch

STREAMING_METHODS = ("stream", "astream", "_chat_model_stream_v3", "_achat_model_stream_v3")


def hook_generation(run: Callable[..., Any], arun: Callable[..., Any]) -> None:
    """`run(generate, model, messages, stop, run_manager, **options)` comes between the callbacks and the model."""
    takes = ["messages", "stop", "run_manager"]
    patch(BaseChatModel, "_generate_with_cache", takes)(run)
    patch(BaseChatModel, "_agenerate_with_cache", takes)(arun)


def hook_entries(generate: Callable[..., Any], agenerate: Callable[..., Any], stream: Callable[..., Any]) -> None:
    """Each takes `(method, model, *args, **options)`, before any callback has seen the call."""
    patch(BaseChatModel, "generate", takes=["messages", "stop"])(generate)

    @patch(BaseChatModel, "agenerate", takes=["messages", "stop"])
    async def agenerate_or_halt(*args: Any, **options: Any) -> Any:
        try:
            return await agenerate(*args, **options)
        except AttributeError as error:
            # LangChain takes a `BaseException` for a result and trips over it, which would make a halt catchable.
            if isinstance(error.obj, Halt):
                raise error.obj from None
            raise

    for name in STREAMING_METHODS:
        patch(BaseChatModel, name, takes=["input", "stop"])(stream)


class StreamingFrom:
    """Stands in for a model in LangChain's streaming methods, which skip the path that `invoke` takes."""

    _stream_chat_model_events = _astream_chat_model_events = None
    _iter_v2_events, _aiter_v2_events = BaseChatModel._iter_v2_events, BaseChatModel._aiter_v2_events

    def __init__(self, model: BaseChatModel, chunks: Callable[..., Any], achunks: Callable[..., Any]) -> None:
        self._model, self._stream, self._astream = model, chunks, achunks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def chunks_of(model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any]) -> Any:
    yield from model._stream(messages, **options)


async def achunks_of(model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any]) -> Any:
    async for chunk in model._astream(messages, **options):
        yield chunk


def check_complete(model: BaseChatModel, chunks: list[ChatGenerationChunk]) -> None:
    if check := getattr(model, "_raise_if_stream_incomplete", None):  # not in early releases
        check(chunks)


def replay_events(model: BaseChatModel, result: ChatResult, run_manager: Any, options: dict[str, Any]) -> None:
    model._replay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)


async def areplay_events(model: BaseChatModel, result: ChatResult, run_manager: Any, options: dict[str, Any]) -> None:
    await model._areplay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)


def cache_key(model: BaseChatModel, messages: list[BaseMessage], options: Any) -> tuple[str, str]:
    return dumps([message.model_copy(update={"id": None}) for message in messages]), model._get_llm_string(**options)


def look_up(cache: BaseCache, model: BaseChatModel, messages: list[BaseMessage], options: Any) -> ChatResult | None:
    """The reply in the user's own cache."""
    found = cache.lookup(*cache_key(model, messages, options))
    return ChatResult(generations=model._convert_cached_generations(found)) if isinstance(found, list) else None


def standard_params(model: BaseChatModel, **options: Any) -> dict[str, Any]:
    """The provider, model name, temperature and so on, as `ls_provider`, `ls_model_name` and `ls_temperature`."""
    return dict(model._get_ls_params_with_defaults(**options))
