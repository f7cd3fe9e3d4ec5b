"""`kit.lm` and `kit.chat_model`: a model of either library from whatever names one."""

import re
from typing import Any

import dspy
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable

from kit.models.chat import DspyChatModel
from kit.models.failures import ModelSetupError
from kit.models.hooks import install
from kit.models.hosted import hosted_lm
from kit.models.langchain import langchain_lm
from kit.models.limits import NO_LIMITS, Limits
from kit.models.local.engine import local_lm
from kit.models.prices import Price, checked_price
from kit.models.replacing import as_chat_model
from kit.private.dspy.providers import engine_of
from kit.redaction import redact, redact_value

_HOSTED_WORKERS = 8
_SERVER_SETTINGS = {"base_url", "api_base"}


def lm(
    model: Any = "local",
    *,
    price: Price | None = None,
    rpm: float | None = None,
    tpm: float | None = None,
    adapter: Any = None,
    **settings: Any,
) -> dspy.LM:
    """A model from "local", "local:HUB_ID or FILE.gguf", a DSPy model name or a LangChain chat model.

    `price` is dollars per million input, output and optionally cached input tokens. `rpm` and `tpm` cap its requests
    and tokens a minute. `adapter` formats this model's prompts, unless one is set in DSPy's settings. Other settings go
    to `dspy.LM`. Replies are replayed only in evaluations, compiles and replays, unless `cache` is True or False.
    """
    install()
    try:
        made = _make(model, {name: value for name, value in settings.items() if value is not None})
    except (ValueError, dspy.LMConfigurationError) as error:
        raise ModelSetupError(redact(str(error))) from None
    if price is not None:
        made.price = checked_price(price)
    if (limits := Limits(rpm, tpm)) != NO_LIMITS:
        made.limits = limits | getattr(made, "limits", NO_LIMITS)
    if adapter is not None:
        made.kit_adapter = adapter
    return made


def chat_model(model: Any = "local", **settings: Any) -> BaseChatModel:
    """A LangChain chat model, with tools, structured output and streaming, from anything that `lm` takes."""
    return as_chat_model(lm(model, **settings), always_replays=settings.get("cache") is True)


def _make(model: Any, settings: dict[str, Any]) -> dspy.LM:
    if isinstance(model, DspyChatModel):
        model = model.dspy_lm
    has_server = bool(_SERVER_SETTINGS & settings.keys())
    if isinstance(model, dspy.BaseLM):
        if not has_server or not isinstance(engine_of(model), str):
            return model.copy(**settings)
        # The old server's credentials stay behind.
        kept = {name: v for name, v in model.kwargs.items() if name not in _SERVER_SETTINGS and not _is_private(name)}
        return hosted_lm(model.model, **{**kept, "cache": model.cache, "num_retries": model.num_retries, **settings})
    if isinstance(model, Runnable):
        return langchain_lm(model, **settings)
    if not isinstance(model, str) or not model.strip():
        raise ModelSetupError(
            f'{model!r} is not a model. Give "local", a name like "openai/gpt-4o-mini" or a chat model.'
        )
    name, settings = model.strip(), {"cache": None, **settings}
    kind, _, source = name.partition(":")
    if kind.lower() == "local":
        if has_server:
            raise ModelSetupError(
                "The local model takes no base URL. Give the name that the server knows its model by."
            )
        return local_lm(source.strip(), **settings)
    return hosted_lm(name, **settings)


def describe(lm: dspy.BaseLM | None) -> dict[str, Any]:
    """A model's name and settings, without credentials."""
    if lm is None:
        return {}
    settings = {name: v for name, v in lm.kwargs.items() if v is not None and not _is_private(name)}
    plain = {name: v if isinstance(v, str | int | float | list | dict) else str(v) for name, v in settings.items()}
    return redact_value({"model": lm.model, **plain, "cache": lm.cache is not False})


def _is_private(setting: str) -> bool:
    return bool(re.search(r"key|secret|password|header|query|token(?!s)", setting, re.IGNORECASE))


def suggested_workers(lm: dspy.BaseLM | None) -> int:
    return getattr(engine_of(lm), "suggested_workers", _HOSTED_WORKERS)
