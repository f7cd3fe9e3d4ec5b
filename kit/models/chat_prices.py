"""A LangChain chat model's name and price, as DSPy would give them."""

from typing import Any

from dspy import lm15
from langchain_core.language_models import BaseChatModel

from kit.models.prices import Price, cost, stated_price
from kit.private.dspy.providers import listed_cost, listed_price
from kit.private.langchain.calls import standard_params

PRICE_KEY = "dollars_per_million_tokens"  # in a model's metadata

_PROVIDERS = {"google_genai": "gemini", "google_vertexai": "vertex", "amazon_bedrock": "bedrock"}


def model_name(model: BaseChatModel, **options: Any) -> str:
    """`provider/model`."""
    if lm := getattr(model, "dspy_lm", None):
        return lm.model
    params = standard_params(model, **options)
    name = params.get("ls_model_name")
    return f"{params.get('ls_provider')}/{name}" if name else type(model).__name__


def model_price(model: BaseChatModel, name: str) -> Price | None:
    provider, bare_name = _listed_as(name)
    return _stated(model, name) or (listed_price(provider, bare_name) if bare_name else None)


def reply_cost(model: BaseChatModel, name: str, reply: Any) -> float | None:
    """With a listed price, this heeds cache reads and writes, long contexts and service tiers."""
    usage = getattr(reply, "usage_metadata", None) or {}
    inputs, outputs = usage.get("input_tokens"), usage.get("output_tokens")
    plain_cost = cost(model_price(model, name), inputs, outputs, token_counts(usage).cache_read_tokens)
    if plain_cost is None or _stated(model, name):
        return plain_cost
    counts, details = token_counts(usage), usage.get("input_token_details", {})
    tier = next((tier for tier in ("priority", "flex") if tier in details), None)
    dollars = listed_cost(*_listed_as(name), counts, tier, long_writes=False)
    if dollars is not None and (for_an_hour := details.get("ephemeral_1h_input_tokens")):
        dearer = listed_cost(*_listed_as(name), counts, tier, long_writes=True) or dollars
        dollars += (dearer - dollars) * for_an_hour / counts.cache_write_tokens
    return plain_cost if dollars is None else dollars


def token_counts(usage: Any) -> Any:
    given, written = usage.get("input_token_details", {}), usage.get("output_token_details", {})

    def total(details: dict[str, int], *endings: str) -> int | None:  # a service tier puts its name in front
        return sum(count or 0 for name, count in details.items() if name.endswith(endings)) or None

    return lm15.Usage(
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
        cache_read_tokens=total(given, "cache_read"),
        cache_write_tokens=total(given, "5m_input_tokens", "1h_input_tokens") or total(given, "cache_creation"),
        reasoning_tokens=total(written, "reasoning"),
        input_audio_tokens=total(given, "audio"),
        output_audio_tokens=total(written, "audio"),
    )


def _stated(model: BaseChatModel, name: str) -> Price | None:
    own = (model.metadata or {}).get(PRICE_KEY)
    return own or stated_price(name) or stated_price(name.partition("/")[2]) or getattr(model, "price", None)


def _listed_as(name: str) -> tuple[str, str]:
    provider, _, bare_name = name.partition("/")
    return _PROVIDERS.get(provider, provider), bare_name.removeprefix("models/")
