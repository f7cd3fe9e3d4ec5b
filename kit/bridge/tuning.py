"""A tuning: what a program changes at one call site, as plain data."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import dspy
from pydantic import BaseModel, ConfigDict, field_validator

from kit.errors import KitError

Demo = dict[str, Any]

# None of these can carry a key, or send one elsewhere.
PLAIN_SETTINGS = frozenset(
    """temperature top_p top_k min_p max_tokens max_completion_tokens n seed stop rollout_id cache logprobs
    frequency_penalty presence_penalty reasoning reasoning_effort thinking verbosity""".split()  # noqa: SIM905
)


def _only_plain(settings: dict[str, Any]) -> dict[str, Any]:
    if other := sorted(settings.keys() - PLAIN_SETTINGS):
        raise ValueError(f"the setting {other[0]} cannot be part of a program")
    return settings


class ModelChoice(BaseModel):
    """A model without its key or address. One that is `supplied` needs those from whoever loads the program."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    settings: dict[str, Any] = {}
    supplied: bool = False
    trained_from: str | None = None
    weights: str | None = None  # The SHA-256 of a trained local model's file, which is kept beside the program.

    _plain = field_validator("settings")(_only_plain)

    @classmethod
    def of(cls, lm: dspy.BaseLM) -> ModelChoice:
        given = {name: value for name, value in lm.kwargs.items() if value is not None}
        by_name = type(lm) is dspy.LM and getattr(lm, "engine", "auto") == "auto" and given.keys() <= PLAIN_SETTINGS
        settings = {name: value for name, value in given.items() if name in PLAIN_SETTINGS}
        training = {"trained_from": getattr(lm, "trained_from", None), "weights": getattr(lm, "weights_digest", None)}
        return cls(name=lm.model, settings=settings, supplied=not by_name or hasattr(lm, "kit_adapter"), **training)

    def model(self, offered: Iterable[dspy.BaseLM]) -> dspy.BaseLM:
        """The offered model of this name with these settings, or else one from the name alone."""
        if self.trained_from and not self.weights:  # A hosted one is at the address of its base.
            named = [lm for lm in offered if lm.model in (self.name, self.trained_from)]
            offered = [lm.copy(model=self.name) for lm in named] or ([] if self.supplied else [dspy.LM(self.name)])
            for lm in offered:
                lm.trained_from = self.trained_from
        for lm in offered:
            if lm.model == self.name:
                own = ModelChoice.of(lm).settings
                return lm if own == self.settings else lm.copy(**dict.fromkeys(own) | self.settings)
        if self.supplied:
            mend = "Give it: kit.load(path, graph, models=[model])."
            raise KitError(f"The program uses the model {self.name}, which its name alone cannot rebuild. {mend}")
        return dspy.LM(self.name, **self.settings)


class Tuning(BaseModel):
    """Where a part is None or empty, the source's own stands."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    instructions: str | None = None
    tool_notes: dict[str, str] = {}
    demos: list[Demo] | None = None
    settings: dict[str, Any] = {}
    model: ModelChoice | None = None

    _plain = field_validator("settings")(_only_plain)

    def __bool__(self) -> bool:
        return self.demos is not None or any(vars(self).values())

    def parts(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


def plain_settings(config: Mapping[str, Any], site: str) -> dict[str, Any]:
    try:
        return _only_plain(json.loads(json.dumps(config)))
    except (TypeError, ValueError) as error:
        raise KitError(f"The config of {site} cannot be saved: {error}. Set it in the graph's source.") from None


def without_personal_data(value: Any, keep: str) -> Any:
    """The demo or text with made-up values for personal ones, apart from those that occur in `keep`."""
    return _replaced(json.dumps(value), keep)


@functools.lru_cache(maxsize=4096)  # Candidates share most of their demos.
def _replaced(value: str, keep: str) -> Any:
    from kit.personal_data import replace_personal_data  # Not at the top: serving needs no detectors.

    return replace_personal_data(json.loads(value), keep)
