"""A shortcut's label in the form that each library's caller expects from a model."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from copy import deepcopy
from typing import Any

import dspy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import TypeAdapter

from kit import context
from kit.bridge import chat_demos
from kit.bridge.tuning import Demo

NO_REASONING = "A classifier gave this answer, with no model call."


def prediction(label: Demo, signature: Any) -> dspy.Prediction | None:
    """None if the signature does not allow the label, or wants more."""
    values = {"reasoning": NO_REASONING} | deepcopy(label)
    try:
        fields = {n: TypeAdapter(f.annotation).validate_python(values[n]) for n, f in signature.output_fields.items()}
    except Exception:
        return None
    return dspy.Prediction.from_completions([fields], signature=signature)


class Shortcut(BaseChatModel):
    """Stands in for the model in one call, so that callbacks, streams and traces see a reply as usual."""

    reply: AIMessage

    @classmethod
    def of(
        cls, model: Any, options: Mapping[str, Any], tools: Collection[str], schema: str | None, label: Demo
    ) -> Shortcut | None:
        """None if the label calls a tool that is not offered."""
        if not (turns := chat_demos.turns_of(deepcopy(label), tools, schema)):
            return None
        # A shortcut answers only a conversation's first call, so these ids are unique in it, and repeatable.
        calls = [{**call, "id": f"short{at:04}"} for at, call in enumerate(turns[-1].get("tool_calls", ()))]
        reply = AIMessage(turns[-1].get("content", ""), tool_calls=calls, response_metadata={"model_name": "shortcut"})
        if options.get("response_format") and not calls and isinstance(label["reply"], dict):
            reply.additional_kwargs["parsed"] = deepcopy(label["reply"])  # Where ChatOpenAI's parser looks.
        return cls(reply=reply, cache=False, callbacks=model.callbacks, tags=model.tags)

    @property
    def _llm_type(self) -> str:
        return "shortcut"

    def _generate(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.reply)])

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        with context.using(sending=self):
            reply = self.invoke(input, config, **options)
        yield _as_chunk(reply)

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        with context.using(sending=self):
            reply = await self.ainvoke(input, config, **options)
        yield _as_chunk(reply)


def _as_chunk(reply: Any) -> AIMessageChunk:
    same = {
        name: getattr(reply, name) for name in ("content", "id", "tool_calls", "additional_kwargs", "response_metadata")
    }
    return AIMessageChunk(**same, chunk_position="last")
