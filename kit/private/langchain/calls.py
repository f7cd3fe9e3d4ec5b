"""Routes the calls of LangChain chat models through the gateway."""

from functools import wraps
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult

from kit.errors import Halt
from kit.models import gateway
from kit.private.dspy.calls import open_files
from kit.private.langchain.exchange import ChatExchange
from kit.private.langchain.streams import route_streams


def install() -> None:
    base: Any = BaseChatModel
    generate, agenerate = base._generate_with_cache, base._agenerate_with_cache

    @wraps(generate)
    def generate_through_gateway(
        model: BaseChatModel, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if gateway.being_sent():
            return generate(model, messages, stop, run_manager, **options)
        exchange = ChatExchange(model, messages, {"stop": stop, **options}, run_manager)
        sent = False

        def send() -> ChatResult:
            nonlocal sent
            sent = True
            exchange.admit()
            return generate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options)

        result = gateway.run(exchange, send)
        if not sent:
            model._replay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)
        return result

    @wraps(agenerate)
    async def agenerate_through_gateway(
        model: BaseChatModel, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if gateway.being_sent():
            return await agenerate(model, messages, stop, run_manager, **options)
        await open_files()
        exchange = ChatExchange(model, messages, {"stop": stop, **options}, run_manager)
        sent = False

        async def send() -> ChatResult:
            nonlocal sent
            sent = True
            exchange.admit()
            return await agenerate(exchange.chat_model, messages, run_manager=run_manager, **exchange.options)

        result = await gateway.arun(exchange, send)
        if not sent:
            await model._areplay_v2_events_for_cache_hit(result.generations, run_manager=run_manager, **options)
        return result

    base._generate_with_cache, base._agenerate_with_cache = generate_through_gateway, agenerate_through_gateway
    base.agenerate = _letting_halts_out(base.agenerate)
    route_streams()


def _letting_halts_out(agenerate: Any) -> Any:
    """LangChain takes a `BaseException` for a result and trips over it, which would make a halt catchable."""

    @wraps(agenerate)
    async def agenerate_or_halt(*args: Any, **kwargs: Any) -> Any:
        try:
            return await agenerate(*args, **kwargs)
        except AttributeError as error:
            if isinstance(error.obj, Halt):
                raise error.obj from None
            raise

    return agenerate_or_halt
