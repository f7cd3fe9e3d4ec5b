"""A tuning: what a program changes at one call site, as plain data."""

import base64
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import dspy
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from kit.errors import KitError

Demo = dict[str, Any]

MOST_POOLED = 100_000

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
    hub_id: str | None = None  # Of a local model that can be downloaded.

    _plain = field_validator("settings")(_only_plain)

    @classmethod
    def of(cls, lm: dspy.BaseLM) -> ModelChoice:
        given = {name: value for name, value in lm.kwargs.items() if value is not None}
        by_name = type(lm) is dspy.LM and getattr(lm, "engine", "auto") == "auto" and given.keys() <= PLAIN_SETTINGS
        settings = {name: value for name, value in given.items() if name in PLAIN_SETTINGS}
        origin = {"trained_from": getattr(lm, "trained_from", None), "weights": getattr(lm, "weights_digest", None)}
        origin["hub_id"] = getattr(lm, "hub_id", None)
        return cls(name=lm.model, settings=settings, supplied=not by_name or hasattr(lm, "kit_adapter"), **origin)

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
            mend = "Give it: kit.load(path, graph, models=[model]), or --models."
            raise KitError(f"The program uses the model {self.name}, which its name alone cannot rebuild. {mend}")
        return dspy.LM(self.name, **self.settings)


class _Large(BaseModel):
    """A part of a tuning that is too large to convert or hash for every row."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.data).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Large) and self.key == other.key)


class Pool(_Large):
    """The demos from which a call takes its nearest."""

    embedder: str
    fields: list[str] = []  # The inputs of a predictor that are compared. A chat model has only its request.
    constant: list[str] = []  # Digests of its other inputs, or of the lines that every prompt has.
    is_masked: bool = False  # Some personal data in it got made-up values.
    demos: list[Demo] = Field(min_length=1, max_length=MOST_POOLED, repr=False)
    vectors: list[str] = Field(default=[], repr=False)  # For each demo, signed bytes in base 64.

    @model_validator(mode="after")
    def _has_a_vector_for_each_demo(self) -> Self:
        lengths = {len(base64.b64decode(vector, validate=True)) for vector in self.vectors}
        if (self.vectors or self.embedder != "lexical") and (len(self.vectors) != len(self.demos) or len(lengths) > 1):
            raise ValueError("each demo of a pool needs a vector, and all of one length")
        return self


class Shortcut(_Large):
    """A linear classifier on the vectors of a pool's embedder, which answers in the model's place when it is sure."""

    least_confidence: FiniteFloat
    least_similarity: FiniteFloat  # To the nearest demo.
    closeness: FiniteFloat  # What a label's score gains for the similarity of its nearest demo.
    labels: list[Demo] = Field(min_length=2, repr=False)
    weights: list[list[FiniteFloat]] = Field(repr=False)  # For each label, with its bias last.

    @functools.cached_property
    def matrix(self) -> Any:
        import numpy as np

        return np.array(self.weights)


class Tuning(BaseModel):
    """Where a part is None or empty, the source's own stands."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    instructions: str | None = None
    tool_notes: dict[str, str] = {}
    demos: list[Demo] | None = None
    settings: dict[str, Any] = {}
    model: ModelChoice | None = None
    nearest: int = Field(default=0, ge=0)  # How many demos of the pool follow the fixed ones.
    shortcut: Shortcut | None = None
    pool: Pool | None = None

    _plain = field_validator("settings")(_only_plain)

    @model_validator(mode="after")
    def _has_its_pool(self) -> Self:
        if (self.nearest or self.shortcut) and not self.pool:
            raise ValueError("nearest demos and a shortcut need a pool")
        return self

    def __bool__(self) -> bool:
        return self.demos is not None or any(vars(self).values())

    def pooled(self) -> str:
        """What it does with its pool, in words."""
        size = len(self.pool.demos) if self.pool else 0
        parts = [f"the {self.nearest} nearest of {size:,} demos"] if self.nearest else []
        parts += [f"a shortcut for {len(self.shortcut.labels)} labels"] if self.shortcut else []
        return ", ".join(parts)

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
