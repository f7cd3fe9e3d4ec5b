"""The streams of LangChain chat models, through the gateway."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, contextmanager
from functools import partial
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel, generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from kit.models import cache, gateway, replacing, sending
from kit.models.chat_calls import ChatExchange, finish_reasons
from kit.private.langchain import calls


def hook_entries() -> None:
    calls.hook_entries(replacing.generate, replacing.agenerate, _stream)


def _stream(method: Any, model: BaseChatModel, *args: Any, **options: Any) -> Any:
    if gateway.being_sent():
        return method(model, *args, **options)
    model, options, parsed_as = replacing.replaced(model, options)
    stand_in = calls.StreamingFrom(model, partial(_chunks, model), partial(_achunks, model))
    return replacing.with_parsed(method(stand_in, *args, **options), parsed_as)


def _chunks(model: BaseChatModel, messages: list[BaseMessage], run_manager: Any = None, **options: Any) -> Any:
    exchange = ChatExchange(model, messages, options, run_manager)
    if whole := _replayed(exchange):
        yield whole
        return
    with _receiving(exchange) as chunks, ExitStack() as sources:

        def start() -> tuple[Iterator[Any], Any]:
            source = sources.enter_context(closing(calls.chunks_of(exchange.chat_model, messages, exchange.options)))
            return source, next(source, None)

        # Entered for each chunk, so that the code which reads the stream stays outside.
        with exchange.sending():
            source, chunk = sending.send(exchange, start)
        while chunk is not None:
            chunks.append(chunk)
            yield chunk
            with exchange.sending():
                chunk = next(source, None)


async def _achunks(model: BaseChatModel, messages: list[BaseMessage], run_manager: Any = None, **options: Any) -> Any:
    await cache.open_files()
    exchange = ChatExchange(model, messages, options, run_manager)
    if whole := _replayed(exchange):
        yield whole
        return
    with _receiving(exchange) as chunks:
        async with AsyncExitStack() as sources:

            async def start() -> tuple[AsyncIterator[Any], Any]:
                source = calls.achunks_of(exchange.chat_model, messages, exchange.options)
                return source, await anext(await sources.enter_async_context(aclosing(source)), None)

            with exchange.sending():
                source, chunk = await sending.asend(exchange, start)
            while chunk is not None:
                chunks.append(chunk)
                yield chunk
                with exchange.sending():
                    chunk = await anext(source, None)


def _replayed(exchange: ChatExchange) -> ChatGenerationChunk | None:
    if (result := exchange.recall()) is None:
        return None
    reply = exchange.count(result, replayed=True).generations[0].message
    fields = {name: value for name, value in reply if name != "type"}
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


@contextmanager
def _receiving(exchange: ChatExchange) -> Iterator[list[ChatGenerationChunk]]:
    """Count whatever arrives of the reply, and keep the reply if all of it did."""
    chunks: list[ChatGenerationChunk] = []
    try:
        with exchange.working():
            yield chunks
    finally:
        result = exchange.count(generate_from_stream(iter(chunks))) if chunks else None
    with exchange.sending():
        calls.check_complete(exchange.chat_model, chunks)
        is_blank = not any(c.text or finish_reasons(c) or getattr(c.message, "tool_call_chunks", None) for c in chunks)
        exchange.checked(ChatResult(generations=[]) if is_blank or not result else result)
    # Most models accept a stream that simply stops. Cached, such a stump would be served for ever.
    if (
        result
        and not is_blank
        and any(finish_reasons(c) or getattr(c.message, "chunk_position", None) == "last" for c in chunks)
    ):
        exchange.remember(result)
