"""Routes the streams of LangChain chat models through the gateway. They skip the path that `invoke` takes."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import wraps
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel, _has_finish_signal, generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk

from kit.models import gateway
from kit.private.dspy.calls import open_files
from kit.private.langchain.exchange import ChatExchange


def route_streams() -> None:
    for name in ("stream", "astream", "_chat_model_stream_v3", "_achat_model_stream_v3"):
        setattr(BaseChatModel, name, _on_stand_in(getattr(BaseChatModel, name)))


def _on_stand_in(method: Any) -> Any:
    @wraps(method)
    def stream_through_gateway(model: BaseChatModel, *args: Any, **kwargs: Any) -> Any:
        return method(model if gateway.being_sent() else _Streaming(model), *args, **kwargs)

    return stream_through_gateway


class _Streaming:
    """Stands in for a model in LangChain's streaming methods."""

    _stream_chat_model_events = _astream_chat_model_events = None
    _iter_v2_events, _aiter_v2_events = BaseChatModel._iter_v2_events, BaseChatModel._aiter_v2_events

    def __init__(self, model: BaseChatModel) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _stream(self, messages: list[BaseMessage], run_manager: Any = None, **options: Any) -> Iterator[Any]:
        exchange = ChatExchange(self._model, messages, options, run_manager)
        if whole := _replayed(exchange):
            yield whole
            return
        with _receiving(exchange) as chunks, closing(_chunks_of(exchange)) as source:
            while True:
                # Entered for each chunk, so that the code which reads the stream stays outside.
                with exchange.sending():
                    chunk = next(source, None)
                if chunk is None:
                    return
                chunks.append(chunk)
                yield chunk

    async def _astream(
        self, messages: list[BaseMessage], run_manager: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        await open_files()
        exchange = ChatExchange(self._model, messages, options, run_manager)
        if whole := _replayed(exchange):
            yield whole
            return
        with _receiving(exchange) as chunks:
            async with aclosing(_achunks_of(exchange)) as source:
                while True:
                    with exchange.sending():
                        chunk = await anext(source, None)
                    if chunk is None:
                        return
                    chunks.append(chunk)
                    yield chunk


def _replayed(exchange: ChatExchange) -> ChatGenerationChunk | None:
    if (result := exchange.recall()) is None:
        return None
    fields = exchange.count(result, replayed=True).generations[0].message.model_dump(exclude={"type"})
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


@contextmanager
def _receiving(exchange: ChatExchange) -> Iterator[list[ChatGenerationChunk]]:
    """Admit the request, count whatever arrives of the reply, and keep the reply if all of it did."""
    with exchange.sending():
        exchange.admit()
    chunks: list[ChatGenerationChunk] = []
    try:
        yield chunks
    finally:
        result = exchange.count(generate_from_stream(iter(chunks))) if chunks else None
    with exchange.sending():
        exchange.chat_model._raise_if_stream_incomplete(chunks)
    # Most models accept a stream that simply stops. Cached, such a stump would be served for ever.
    if result and any(map(_ends_the_reply, chunks)):
        exchange.remember(result)


def _ends_the_reply(chunk: ChatGenerationChunk) -> bool:
    marked = getattr(chunk.message, "chunk_position", None) == "last"
    return marked or _has_finish_signal({**(chunk.generation_info or {}), **chunk.message.response_metadata})


def _chunks_of(exchange: ChatExchange) -> Any:
    yield from exchange.chat_model._stream(exchange.messages, **exchange.options)


async def _achunks_of(exchange: ChatExchange) -> Any:
    async for chunk in exchange.chat_model._astream(exchange.messages, **exchange.options):
        yield chunk
