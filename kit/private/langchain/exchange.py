"""A request to a LangChain chat model, in the gateway's terms."""

import uuid
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from langchain_core.caches import BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models.chat_models import BaseChatModel
from langchain_core.load import dumps
from langchain_core.messages import (
    BaseMessage,
    convert_to_openai_messages,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, ChatResult

from kit import context
from kit.models import gateway
from kit.models.identity import digest, fingerprint, identity
from kit.models.prices import Price, cost, input_share, stated_price
from kit.models.usage import Call
from kit.private.dspy.calls import cache_get, cache_key, cache_put, listed_price
from kit.values import plain

_CACHE_FORMAT = "kit-langchain-reply-1"
_PROVIDERS = {"google_genai": "gemini", "google_vertexai": "vertex", "amazon_bedrock": "bedrock"}


def model_name(model: BaseChatModel, **options: Any) -> str:
    """`provider/model`, as DSPy would name it."""
    params = model._get_ls_params_with_defaults(**options)
    name = params.get("ls_model_name")
    return f"{params.get('ls_provider')}/{name}" if name else type(model).__name__


def model_price(model: BaseChatModel, name: str) -> Price | None:
    provider, _, bare_name = name.partition("/")
    stated = stated_price(name) or stated_price(bare_name) or getattr(model, "price", None)
    return stated or (listed_price(_PROVIDERS.get(provider, provider), bare_name) if bare_name else None)


def model_identity(model: BaseChatModel) -> str | None:
    first_seen = identity(model)
    return first_seen and digest([first_seen, model._get_ls_params_with_defaults()])


class Entry(Protocol):
    """This call's place in the journal of the node that makes it."""

    def recall(self) -> Any: ...

    def note(self, replies: Any) -> None: ...


class ChatExchange(gateway.Exchange[ChatResult]):
    # Takes a function that describes the request. Durable tools set it.
    open_entry: ClassVar[Callable[[Callable[[], Any]], Entry | None]] = staticmethod(lambda describe: None)

    def __init__(self, model: BaseChatModel, messages: list[BaseMessage], options: dict[str, Any], run: Any) -> None:
        trial = context.current().trial
        if row := context.current().row:
            row.offered_tools.update(_tool_names(options.get("tools") or options.get("functions")))
        self.messages, self.options = messages, options
        self.own_cache = _own_cache(model)
        self.request = self._cache_request(model, trial) if trial is not None and model.cache is not False else None
        if trial:
            model = self._for_trial(model, trial)
        self.chat_model = model
        name = model_name(model, **options)
        key = cache_key(self.request) if self.request else None
        self._entry = ChatExchange.open_entry(lambda: [name, fingerprint(self._content())])
        # A key of its own makes the gateway ask the journal and the user's cache, whose hits are no spending.
        may_recall = self._entry is not None or self.own_cache is not None
        super().__init__(name, key or (uuid.uuid4().hex if may_recall else None))
        self.request = self.request if key else None
        self.id = str(run.run_id) if run else None

    def _content(self) -> list[Any]:
        # Ids and response metadata differ from run to run and are not sent.
        skipped = {"id", "response_metadata", "usage_metadata", "artifact"}
        messages = [plain({k: v for k, v in vars(message).items() if k not in skipped}) for message in self.messages]
        return [messages, {name: value for name, value in self.options.items() if value is not None}]

    def _cache_request(self, model: BaseChatModel, trial: int) -> dict[str, Any] | None:
        name = model_identity(model)
        request = name and fingerprint([name, *self._content(), trial])
        return {"format": _CACHE_FORMAT, "request": request} if request else None

    def _for_trial(self, model: BaseChatModel, trial: int) -> BaseChatModel:
        """Get past the user's own cache and fixed seed, either of which would repeat the first trial."""
        changes: dict[str, Any] = {} if self.own_cache is None else {"cache": False}
        self.own_cache = None
        if isinstance(seed := self.options.get("seed"), int):
            self.options = {**self.options, "seed": seed + trial}
        elif isinstance(seed := getattr(model, "seed", None), int):
            changes["seed"] = seed + trial
        return model.model_copy(update=changes) if changes else model

    def price(self) -> Price | None:
        return model_price(self.chat_model, self.model)

    def recall(self) -> ChatResult | None:
        record = self._entry and self._entry.recall()
        if record := record or (self.request and self.key and cache_get(self.request, self.key)):
            # A fresh id, or `add_messages` would take the reply for an edit of the original.
            replies = [m.model_copy(update={"id": f"lc_run--{uuid.uuid4()}"}) for m in messages_from_dict(record)]
            return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])
        if self.own_cache is not None:
            prompt = dumps([message.model_copy(update={"id": None}) for message in self.messages])
            found = self.own_cache.lookup(prompt, self.chat_model._get_llm_string(**self.options))
            if isinstance(found, list):
                return ChatResult(generations=self.chat_model._convert_cached_generations(found))
        return None

    def remember(self, result: ChatResult) -> None:
        record = [plain(message_to_dict(choice.message)) for choice in result.generations]
        if self._entry:
            self._entry.note(record)
        if self.request:
            cache_put(self.request, record)

    def calls(self, result: ChatResult) -> list[Call]:
        reply = result.generations[0].message
        usage = getattr(reply, "usage_metadata", None) or {}
        inputs, outputs = usage.get("input_tokens"), usage.get("output_tokens")
        *messages, answer = [_chat_message(message) for message in (*self.messages, reply)]
        dollars = cost(self.price(), inputs, outputs)
        call = Call(
            self.model,
            input_tokens=inputs,
            output_tokens=outputs,
            dollars=dollars,
            input_dollars=input_share(dollars, self.price(), outputs),
            messages=messages,
            reply=str(reply.text),
            tool_calls=answer.get("tool_calls", ()),
        )
        return [call]


def _tool_names(tools: Any) -> list[str]:
    """Each provider has its own shape for a tool, and Gemini's holds several."""
    if isinstance(tools, list | tuple):
        return [name for tool in tools for name in _tool_names(tool)]
    fields = tools if isinstance(tools, dict) else getattr(tools, "__dict__", {})
    if inner := fields.get("function") or fields.get("toolSpec") or fields.get("function_declarations"):
        return _tool_names(inner)
    return [fields["name"]] if fields.get("name") else []


def _own_cache(model: BaseChatModel) -> BaseCache | None:
    if model.cache is False:
        return None
    return model.cache if isinstance(model.cache, BaseCache) else get_llm_cache()


def _chat_message(message: BaseMessage) -> dict[str, Any]:
    try:
        return convert_to_openai_messages([message])[0]
    except (ValueError, KeyError, TypeError):  # a provider's own block, which the chat format lacks
        return {"role": message.type, "content": plain(message.content)}
