"""What a DSPy model's settings come to for one request: its price, its seed, and the model that stands in for it."""

from dataclasses import fields, replace
from typing import Any

import dspy
from dspy import lm15

from kit import context
from kit.models.prices import Price, stated_price
from kit.private.dspy.calls import CLIENT_KEYS, Prepared
from kit.private.dspy.providers import engine_of, listed_price, route_of
from kit.values import digest


def stated_price_of(lm: dspy.BaseLM) -> Price | None:
    return getattr(lm, "price", None) or stated_price(lm.model) or getattr(engine_of(lm), "price", None)


def price_of(lm: dspy.BaseLM) -> Price | None:
    if list_price := getattr(engine_of(lm), "list_price", None):
        return stated_price_of(lm) or list_price()
    return stated_price_of(lm) or ((route := route_of(lm)) and listed_price(route.provider, route.model))


def is_sampled(engine: Any, temperature: float | None) -> bool:
    """Providers sample unless told not to."""
    return bool(getattr(engine, "default_temperature", 1) if temperature is None else temperature)


def seed_for(engine: Any, seed: int | None, rollout_id: Any, cached: bool, sample: Any) -> int | None:
    """Another seed for each trial where the user fixed one, and for each sample too where the engine asks for one."""
    trial = context.current().trial or 0
    rollout = [seed, rollout_id, trial, *([sample] if sample and seed is None else [])]
    if getattr(engine, "wants_seed", False) and (cached or seed is not None or any(rollout)):
        return int(digest(rollout, 7), 16)
    return int(digest([seed, trial], 7), 16) if seed is not None and trial else None


def as_sent(lm: dspy.BaseLM, request: lm15.Request) -> lm15.Request:
    """DSPy sends OpenAI's new name for `max_tokens`, which servers such as Ollama ignore."""
    config = request.config
    if not getattr(lm, "sends_max_tokens", False) or config.max_tokens is None or "max_completion_tokens" in lm.kwargs:
        return request
    extensions = {**(config.extensions or {}), "max_tokens": config.max_tokens}
    return replace(request, config=replace(config, max_tokens=None, extensions=extensions))


def with_settings(lm: dspy.BaseLM, request: lm15.Request, former: dspy.BaseLM | None = None) -> lm15.Request:
    """The request for this model, whose settings fill in what the request left unset or had from its `former` model."""
    unset, own = lm15.Config(), _config_of(lm)
    dropped = _config_of(former) if former else unset
    asked = {field.name: getattr(request.config, field.name) for field in fields(unset)}
    kept = {name: v for name, v in asked.items() if v not in (getattr(unset, name), getattr(dropped, name))}
    return replace(request, model=lm.model, config=replace(own, **kept))


def _config_of(lm: dspy.BaseLM) -> lm15.Config:
    return Prepared.of(lm, ".").request.config


def redirect(lm: dspy.BaseLM, prompt: Any, options: dict[str, Any]) -> tuple[dspy.BaseLM, Any, dict[str, Any]]:
    """Give a call to the model that answers at every call site, if there is one."""
    here = context.current()
    if here.answering(lm) is lm or here.sending:
        return lm, prompt, options
    if _is_a_copy(lm, here.lm) or getattr(lm, "trained_from", None) == here.lm.model:
        return lm, prompt, options
    options = {name: value for name, value in options.items() if name not in CLIENT_KEYS}
    if isinstance(request := options.pop("request", prompt), lm15.Request):
        request = with_settings(here.lm, request, former=lm)
    if (rollout_id := lm.kwargs.get("rollout_id")) is not None:
        options.setdefault("rollout_id", rollout_id)
    return here.lm, request, options


def _is_a_copy(lm: dspy.BaseLM, model: dspy.BaseLM) -> bool:
    """Modules such as `BestOfN` copy the model that they are given, to sample from it."""
    if lm is model:
        return True
    sampling = {"temperature", "rollout_id"}
    first, second = ({k: v for k, v in each.kwargs.items() if k not in sampling} for each in (lm, model))
    is_alike = lm.model == model.model and engine_of(lm) == engine_of(model) and first == second
    return is_alike and ("rollout_id" in lm.kwargs or (lm.kwargs == model.kwargs and lm.history is model.history))
