"""Naming a model to a worker. The worker brings its own address and key, and takes only the sampling settings."""

from collections.abc import Sequence
from typing import Any

import dspy

from kit.errors import Halt, KitError
from kit.models.factory import describe

_SAMPLING = ("temperature", "top_p", "max_tokens", "n", "seed", "rollout_id")
_OWN_TO_A_MACHINE = ("api_base", "base_url", "timeout", "cache")


def fixed_settings(lm: dspy.BaseLM | None) -> dict[str, Any]:
    return {name: value for name, value in describe(lm).items() if name not in (*_SAMPLING, *_OWN_TO_A_MACHINE)}


def reference(lm: dspy.BaseLM | None) -> dict[str, Any] | None:
    if lm is None:
        return None
    return {"fixed": fixed_settings(lm), "cache": lm.cache, **{name: lm.kwargs.get(name) for name in _SAMPLING}}


def resolve(wanted: dict[str, Any] | None, served: Sequence[dspy.BaseLM]) -> dspy.BaseLM | None:
    if wanted is None:
        return None
    for lm in served:
        if (own := reference(lm)) and own["fixed"] == wanted["fixed"]:
            changes = {name: wanted[name] for name in ("cache", *_SAMPLING) if wanted[name] != own[name]}
            return lm.copy(**changes) if changes else lm
    names = ", ".join(lm.model for lm in served) or "none"
    raise Halt(KitError(f"It lacks the model {wanted['fixed']}, and has {names}. Start it with --lm or --teacher-lm."))
