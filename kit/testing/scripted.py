"""A DSPy model that answers from a script."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import dspy
from dspy import lm15

from kit.models.hooks import install
from kit.models.prices import Price, checked_price
from kit.private.dspy.calls import chat_messages
from kit.testing.chat_model import split_reply
from kit.testing.prompt import Prompt
from kit.testing.script import Replies, Script, count_tokens, split_tokens


class ScriptedLM(dspy.LM):
    @property
    def prompts(self) -> list[Prompt]:
        """What reached the model, or any copy of it. Calls answered from the cache did not."""
        return self.engine.script.prompts


def scripted_lm(
    reply: Replies,
    *,
    name: str | None = None,
    price: Price | None = None,
    delay: float = 0,
    cache: bool = False,
    record: bool = True,
    **settings: Any,
) -> ScriptedLM:
    """A model for tests.

    `reply` is a dict of output fields, raw text, a list of those and of errors that is played in a loop, or a function
    of the `Prompt`. `price` is dollars per million input and output tokens. `record=False` keeps no prompts.
    """
    install()
    engine = _Engine(Script(reply, name, record, cache), delay, None if price is None else checked_price(price))
    settings = {"num_retries": 0, **settings}
    return ScriptedLM(name or "scripted", engine=engine, async_engine=_AsyncEngine(engine), cache=cache, **settings)


class _Engine:
    wants_seed = True

    def __init__(self, script: Script, delay: float, price: Price | None) -> None:
        self.script, self.delay, self.price = script, delay, price
        self.cache_identity = script.identity

    def respond(self, request: lm15.Request) -> lm15.Response:
        tools = [tool.name for tool in request.tools]
        prompt = Prompt(chat_messages(request), request.config.temperature, request.config.seed, tools)
        reply = self.script.answer(prompt)
        text, calls = split_reply(prompt, reply) if tools else (prompt.render(reply), [])
        parts = [lm15.ToolCallPart(call["id"], call["name"], call["args"]) for call in calls]
        message = lm15.Message.assistant([lm15.TextPart(text), *parts] if text or not parts else parts)
        usage = lm15.Usage(input_tokens=count_tokens(prompt.text), output_tokens=count_tokens(text))
        return lm15.Response(None, request.model, message, "tool_call" if parts else "stop", usage)

    def complete(self, request: lm15.Request) -> lm15.Response:
        if self.delay:
            time.sleep(self.delay)
        return self.respond(request)

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        yield from _word_by_word(self.complete(request))


class _AsyncEngine:
    def __init__(self, engine: _Engine) -> None:
        self.engine = engine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        await asyncio.sleep(self.engine.delay)
        return self.engine.respond(request)

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        for event in _word_by_word(await self.complete(request)):
            yield event


def _word_by_word(response: lm15.Response) -> Iterator[Any]:
    yield lm15.StreamStartEvent(model=response.model)
    for token in split_tokens("".join(part.text for part in response.message.parts if part.type == "text")):
        yield lm15.StreamDeltaEvent(lm15.TextDelta(token))
    for index, call in enumerate(response.tool_calls, start=1):
        yield lm15.StreamDeltaEvent(lm15.ToolCallDelta(json.dumps(call.input), index, call.id, call.name))
    yield lm15.StreamEndEvent(response.finish_reason, response.usage)
