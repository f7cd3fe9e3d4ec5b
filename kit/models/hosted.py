"""Models behind an HTTP API: a provider's own, or any server that speaks OpenAI's chat protocol."""

import importlib.util
import os
import re
from typing import Any
from urllib.parse import urlsplit

import dspy

from kit.models.failures import ModelSetupError
from kit.private.dspy.providers import provider_host, route_of
from kit.redaction import add_secret

_AT_URL = re.compile(r"(.+?)@(https?://.+)", re.IGNORECASE)
_NO_KEY = "none"  # servers that check no key still want the header


def hosted_lm(name: str, **settings: Any) -> dspy.LM:
    api_base, base_url = settings.pop("api_base", None), settings.pop("base_url", None)
    if at_url := _AT_URL.fullmatch(name):
        name, base_url = at_url.groups()
    if not settings.get("api_key"):
        settings.pop("api_key", None)  # DSPy would take an empty key as leave to use the provider's
    name = re.sub("^vllm/", "hosted_vllm/", name)
    lm = _at_server(name, url, settings) if (url := base_url or api_base) else _at_provider(name, settings)
    if isinstance(key := lm.kwargs.get("api_key"), str) and key != _NO_KEY:
        add_secret(key)
    return lm


def _at_provider(name: str, settings: dict[str, Any]) -> dspy.LM:
    lm = dspy.LM(name, **settings)
    if isinstance(lm.engine, str) and not route_of(lm) and not importlib.util.find_spec("litellm"):
        raise ModelSetupError(
            f'{name!r} names no provider that DSPy knows. Use "local", "local:HUB_ID or FILE.gguf", '
            '"PROVIDER/MODEL" such as "openai/gpt-4o-mini", or "MODEL@http://HOST:PORT/v1" for your own server.'
        )
    return lm


def _at_server(name: str, url: str, settings: dict[str, Any]) -> dspy.LM:
    address = urlsplit(url.strip())
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ModelSetupError(f"{url!r} is not a base URL. Write it like http://localhost:11434/v1.")
    if address.username or address.password:
        raise ModelSetupError("A base URL cannot hold credentials. Pass api_key= or set KIT_API_KEY.")
    # A name alone, like `llama3.2` or `Qwen/Qwen3-8B`, is the server's own name for the model.
    route = route_of(dspy.LM(name)) if "/" in name else None
    name = name if route else f"openai/{name}"
    if address.scheme == "https" and address.hostname == provider_host(route.provider if route else "openai"):
        return dspy.LM(name, api_base=address.geturl(), **settings)
    is_openai = not route or route.provider in ("openai", "openai-chat", "ollama", "vllm")
    path = address.path.rstrip("/").removesuffix("/chat/completions") or ("/v1" if is_openai else "")
    # Without a key of its own, DSPy would send the provider's key from the environment to this other server.
    defaults = {"api_key": os.environ.get("KIT_API_KEY") or _NO_KEY, **({"model_type": "chat"} if is_openai else {})}
    lm = dspy.LM(name, api_base=address._replace(path=path).geturl(), **defaults | settings)
    lm.sends_max_tokens = is_openai and lm.model_type == "chat" and not address.hostname.endswith(".azure.com")
    return lm
