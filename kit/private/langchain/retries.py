"""Turning off the retries inside providers' clients, where no budget or pace can see them."""

from contextlib import suppress
from typing import Any

from langchain_core.language_models import BaseChatModel

from kit import context

_BOTOCORE_RETRIES = 4


def without_retries(model: BaseChatModel) -> tuple[BaseChatModel, int]:
    """A model that sends each request once, and how often this one would have tried again."""
    kind = {base.__name__ for base in type(model).__mro__}
    if "ChatGoogleGenerativeAI" in kind:  # It counts the first try.
        return model.model_copy(update={"max_retries": 1}), max(0, vars(model)["max_retries"] - 1)
    if "ChatAnthropic" in kind:  # It builds its clients on first use, and the copy should share them.
        _ = model._client, model._async_client  # type: ignore[attr-defined]
    if events := getattr(getattr(vars(model).get("client"), "meta", None), "events", None):
        events.register_first("needs-retry.bedrock-runtime", _refuse_retry, unique_id="kit-no-retry")
        attempts = vars(model)["client"].meta.config.retries.get("total_max_attempts")
        return model, attempts - 1 if attempts else _BOTOCORE_RETRIES
    changes, retries = {}, 0
    for name, value in list(vars(model).items()):
        # The clients of OpenAI, Anthropic, Groq and others are built alike. A resource holds its client.
        client = value if hasattr(type(value), "with_options") else getattr(value, "_client", None)
        if hasattr(type(client), "with_options") and getattr(client, "max_retries", None):
            with suppress(TypeError):
                once = client.with_options(max_retries=0)  # type: ignore[union-attr]
                changes[name] = once if client is value else type(value)(once)
                retries = client.max_retries  # type: ignore[union-attr]
    return model.model_copy(update=changes) if changes else model, retries


def _refuse_retry(**event: Any) -> bool | None:
    return False if getattr(context.current().sending, "managed", False) else None
