"""Naming a model to a worker. The worker brings its own address and key, and takes only the sampling settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dspy

from kit.bridge.tuning import ModelChoice
from kit.errors import Halt, KitError
from kit.models.factory import describe
from kit.models.local import trained
from kit.models.local.engine import local_lm

_SAMPLING = ("temperature", "top_p", "max_tokens", "n", "seed", "rollout_id")
_OWN_TO_A_MACHINE = ("api_base", "base_url", "timeout", "cache")


def fixed_settings(lm: dspy.BaseLM | None) -> dict[str, Any]:
    return {name: value for name, value in describe(lm).items() if name not in (*_SAMPLING, *_OWN_TO_A_MACHINE)}


def reference(lm: dspy.BaseLM | None) -> dict[str, Any] | None:
    if lm is None:
        return None
    named = {"fixed": fixed_settings(lm), "cache": lm.cache, **{name: lm.kwargs.get(name) for name in _SAMPLING}}
    if getattr(lm, "trained_from", None):
        file = getattr(lm, "trained_file", None)
        named |= {"trained": ModelChoice.of(lm).model_dump(), "folder": file and str(file.parent)}
    return named


def resolve(wanted: dict[str, Any] | None, served: Sequence[dspy.BaseLM]) -> dspy.BaseLM | None:
    if wanted is None:
        return None
    for lm in [_trained(wanted, served)] if "trained" in wanted else served:
        if (own := reference(lm)) and own["fixed"] == wanted["fixed"]:
            changes = {name: wanted[name] for name in ("cache", *_SAMPLING) if wanted[name] != own[name]}
            return lm.copy(**changes) if changes else lm
    names = ", ".join(lm.model for lm in served) or "none"
    raise Halt(
        KitError(
            f"It lacks the model {wanted['fixed']}, and has {names}. Start it with --lm, --models or --teacher-lm."
        )
    )


def _trained(wanted: dict[str, Any], served: Sequence[dspy.BaseLM]) -> dspy.BaseLM:
    """A hosted model is at the address of its base. Weights are too large to send, so the worker must see the file."""
    choice = ModelChoice(**wanted["trained"])
    try:
        if choice.weights:
            file = trained.find(choice.name, choice.weights, [Path("tuned"), Path(wanted["folder"])])
            served = [local_lm(str(file), cache=None)]
        return choice.model(served)
    except KitError as error:
        raise Halt(error) from error
