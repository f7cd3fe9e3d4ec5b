"""What DSPy knows of providers and their prices."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import dspy
from dspy import lm15
from dspy._vendor.lm15.providers.openai_chat import OpenAIChatLM
from dspy._vendor.lm15.registry import lookup
from dspy.clients import backend_selection
from dspy.clients.costs import estimate_cost
from dspy.clients.model_metadata import model_info

from kit.private.patching import patch

IS_3_4 = not hasattr(dspy.BaseLM, "engine")

_DEFAULT_URLS = {
    "openai": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}


def engine_of(lm: dspy.BaseLM | None) -> Any:
    """A model's own engine, or the name of one of DSPy's. A plugin of DSPy 3.4 is its own engine."""
    return getattr(lm, "_engine_spec", None) or getattr(lm, "_async_engine_spec", None) or lm


def route_of(lm: dspy.BaseLM) -> Any:
    """The provider and model that DSPy sends to by itself; None for a custom engine or a name it does not know."""
    if isinstance(engine_of(lm), str):
        with suppress(lm15.UnknownModelError, lm15.UnsupportedFeatureError):
            return backend_selection.select_backend(lm).resolution if IS_3_4 else backend_selection.resolve(lm)
    return None


def provider_host(provider: str) -> str | None:
    """Where a provider's own API is."""
    definition = lookup(provider)
    url = (definition and definition.access.base_url) or _DEFAULT_URLS.get(provider.removesuffix("-chat"))
    return urlsplit(url).hostname if url else None


@lru_cache(maxsize=256)
def listed_price(provider: str, model: str) -> tuple[float, float] | None:
    """Dollars per million input and output tokens, in the list that DSPy ships."""
    entry = model_info(provider, model)
    inputs, outputs = entry.get("input_cost_per_token"), entry.get("output_cost_per_token")
    return None if inputs is None or outputs is None else (inputs * 1e6, outputs * 1e6)


def listed_with_vision(provider: str, model: str) -> bool:
    return bool(model_info(provider, model).get("supports_vision"))


def listed_cost(provider: str, model: str, usage: Any, tier: str | None, long_writes: bool) -> float | None:
    """What DSPy would charge for this usage, whose totals include its cached and reasoning tokens."""
    if IS_3_4 and "anthropic" in provider:
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        usage = replace(usage, input_tokens=usage.input_tokens - cached)
    if IS_3_4 and provider in ("gemini", "vertex", "xai"):
        usage = replace(usage, output_tokens=usage.output_tokens - (usage.reasoning_tokens or 0))
    config = lm15.Config(service_tier=tier, cache=lm15.CacheConfig(retention="long") if long_writes else None)
    request = lm15.Request(model, (lm15.Message.user("."),), config=config)
    response = lm15.Response(None, model, lm15.Message.assistant("."), "stop", usage)
    return estimate_cost(response, provider=provider, requested_model=model, request=request)[0]


def keep_error_messages() -> None:
    """DSPy drops an error's text unless it is under "error", and vLLM and Bedrock send theirs bare."""

    @patch(OpenAIChatLM, "normalize_error", takes=["status", "body"])
    def with_message(normalize: Any, client: Any, status: int, body: str) -> Any:
        with suppress(ValueError):
            if isinstance(error := json.loads(body), dict) and "error" not in error:
                body = json.dumps({"error": {"message": body, **error}})
        return normalize(client, status, body)
