"""A LangChain chat model that answers from a script."""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict

from kit.models.prices import Price, checked_price
from kit.private.chat_models import offered_tools
from kit.testing.prompt import Prompt
from kit.testing.script import Replies, Script, count_tokens, split_tokens


class ScriptedChatModel(BaseChatModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    script: Script
    model_name: str
    price: Price | None = None
    delay: float = 0

    @property
    def prompts(self) -> list[Prompt]:
        return self.script.prompts

    @property
    def cache_identity(self) -> str:
        return self.script.identity

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> Any:
        return {"ls_provider": "scripted", "ls_model_name": self.model_name, "ls_model_type": "chat"}

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def _respond(self, messages: list[BaseMessage], options: dict[str, Any]) -> ChatResult:
        tools = [tool["name"] for tool in offered_tools(options)]
        prompt = Prompt(convert_to_openai_messages(messages), options.get("temperature"), options.get("seed"), tools)
        text, tool_calls = split_reply(prompt, self.script.answer(prompt))
        inputs, outputs = count_tokens(prompt.text), count_tokens(text)
        usage = {"input_tokens": inputs, "output_tokens": outputs, "total_tokens": inputs + outputs}
        message = AIMessage(text, tool_calls=tool_calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> ChatResult:
        time.sleep(self.delay)
        return self._respond(messages, kwargs)

    async def _agenerate(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> ChatResult:
        await asyncio.sleep(self.delay)
        return self._respond(messages, kwargs)

    def _stream(self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any) -> Iterator[Any]:
        reply: Any = self._generate(messages, **kwargs).generations[0].message
        for token in split_tokens(reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=token))
        calls: Any = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
            for index, call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk(
            content="", tool_call_chunks=calls, usage_metadata=reply.usage_metadata, chunk_position="last"
        )
        yield ChatGenerationChunk(message=last)


def scripted_chat_model(
    reply: Replies,
    *,
    name: str | None = None,
    price: Price | None = None,
    delay: float = 0,
    cache: bool = False,
    record: bool = True,
) -> ScriptedChatModel:
    """Like `scripted_lm`. The reply `{"tool_calls": [{"name": ..., "args": {...}}]}` calls tools."""
    return ScriptedChatModel(
        script=Script(reply, name, record, cache),
        model_name=name or "chat",
        price=None if price is None else checked_price(price),
        delay=delay,
        cache=None if cache else False,
    )


def split_reply(prompt: Prompt, reply: Any) -> tuple[str, list[dict[str, Any]]]:
    """A reply's text and its native tool calls."""
    if isinstance(reply, AIMessage):
        return str(reply.text), [dict(call) for call in reply.tool_calls]
    if not isinstance(reply, Mapping) or "tool_calls" not in reply or "tool_calls" in prompt.output_fields:
        return prompt.render(reply), []
    text = prompt.render(reply) if prompt.output_fields else reply.get("content", "")
    return text, [{"id": f"call_{uuid.uuid4().hex[:12]}", "args": {}, **call} for call in reply["tool_calls"]]
