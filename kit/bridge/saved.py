"""The saved form of a program: versioned JSON that holds prompts and nothing else."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import dspy
from dspy.adapters.utils import serialize_for_json
from pydantic import BaseModel, Field

from kit.bridge.slots import Slot
from kit.files import read_versioned
from kit.redaction import redact_value

VERSION = 1


class SavedPredictor(BaseModel):
    name: str
    node: str
    inputs: list[str]
    outputs: list[str] = Field(min_length=1)
    holder: str
    types: dict[str, str] | None
    rebuilt: bool
    keeps_demos: bool
    source_instructions: str | None
    instructions: str | None
    demos: list[dict[str, Any]]

    @classmethod
    def of(cls, slot: Slot, stand_in: dspy.Predict) -> "SavedPredictor":
        demos = [
            {name: serialize_for_json(value) for name, value in demo.items()} for demo in slot.usable(stand_in.demos)
        ]
        return cls(
            **{name: getattr(slot, name) for name in _SHARED_WITH_SLOT},
            source_instructions=slot.instructions,
            instructions=slot.tuned_instructions(stand_in),
            demos=demos,
        )

    def slot(self) -> Slot:
        return Slot(**{name: getattr(self, name) for name in _SHARED_WITH_SLOT}, instructions=self.source_instructions)


_SHARED_WITH_SLOT = ("name", "node", "inputs", "outputs", "holder", "types", "rebuilt", "keeps_demos")


class SavedProgram(BaseModel):
    format: Literal["kit-program"] = "kit-program"
    version: int = VERSION
    nodes: list[str]
    node_sources: dict[str, str]
    predictors: list[SavedPredictor]

    @classmethod
    def read(cls, path: str | Path) -> "SavedProgram":
        return read_versioned(path, cls, "kit-program", VERSION)

    def text(self) -> str:
        data = self.model_dump()
        # Only the prompts: the rest is keyed by the names of fields and nodes, and `password` is a fair name for one.
        for predictor in data["predictors"]:
            predictor |= {
                part: redact_value(predictor[part]) for part in ("source_instructions", "instructions", "demos")
            }
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"

    def fingerprint(self) -> str:
        """A hash of what reaches the model."""
        prompts = [(p.name, p.instructions or p.source_instructions, p.demos) for p in self.predictors]
        return hashlib.sha256(json.dumps(redact_value(prompts)).encode()).hexdigest()[:12]
