"""The saved form of a program: versioned JSON that holds no code and no key."""

import hashlib
import json
import re
import uuid
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, field_validator, model_validator

from kit.bridge.chat_site import ChatSite
from kit.bridge.dspy_binder import PredictorSite
from kit.bridge.sites import CallSite
from kit.bridge.tuning import Tuning
from kit.files import read_versioned

VERSION = 2

# In the order of the file. Each of their rows takes one line.
_TABLES = (("shortcut", "labels"), ("shortcut", "weights"), ("pool", "demos"), ("pool", "vectors"))
_SITE_CLASSES: dict[str, type[CallSite]] = {"dspy": PredictorSite, "langchain": ChatSite}


class SavedSite(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    library: Literal["dspy", "langchain"]
    source: dict[str, Any]  # What the graph's code said when it was tuned.
    tuning: Tuning

    @field_validator("source", "tuning", mode="before")
    @classmethod
    def _join_lines(cls, part: Any) -> Any:
        lines = part.get("instructions") if isinstance(part, dict) else None
        return part | {"instructions": "\n".join(map(str, lines))} if isinstance(lines, list) else part

    @model_validator(mode="after")
    def _describes_a_site(self) -> SavedSite:
        declared: Any = _SITE_CLASSES[self.library].__dataclass_fields__
        for name, value in self.source.items():
            if name not in declared or not declared[name].compare:
                raise ValueError(f"its source has an unknown part, {name}")
            TypeAdapter(declared[name].type).validate_python(value, strict=True)
        try:
            self.site()
        except TypeError as error:
            raise ValueError(f"its source is incomplete ({error})") from None
        return self

    @classmethod
    def of(cls, site: CallSite, tuning: Tuning) -> SavedSite:
        source = site.description()
        if site.first_call:  # A site from a file is masked already, and serving needs no more.
            from kit.redaction import redact

            source["instructions"] = site.instructions and redact(site.instructions)
        return cls.model_construct(name=site.name, library=site.library, source=source, tuning=tuning)

    def site(self) -> CallSite:
        return _SITE_CLASSES[self.library](**self.source, name=self.name)


class SavedProgram(BaseModel):
    format: Literal["kit-program"] = "kit-program"
    version: int = VERSION
    made_by: dict[str, Any] | None = None  # The compile's model, scores and run.
    graph_options: dict[str, Any] = {}  # For a function that builds the graph.
    nodes: dict[str, str | None]  # With a hash of the source of those that ran.
    call_sites: list[SavedSite]

    @classmethod
    def read(cls, path: str | Path) -> SavedProgram:
        return read_versioned(path, cls, "kit-program", VERSION)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, data: Any) -> Any:
        return _Version1.model_validate(data).migrated() if data.get("version") == 1 else data

    def text(self) -> str:
        data = self.model_dump(exclude={"call_sites"} if self.graph_options else {"call_sites", "graph_options"})
        data["call_sites"] = [
            {"name": s.name, "library": s.library, "source": _in_lines(s.source), "tuning": _in_lines(s.tuning.parts())}
            for s in self.call_sites
        ]
        tables: list[list[Any]] = []
        mark = uuid.uuid4().hex
        for tuning in (site["tuning"] for site in data["call_sites"]):
            for part, name in _TABLES:
                if tuning.get(part, {}).get(name):
                    tables.append(tuning[part][name])
                    tuning[part][name] = mark
        first, *rest = json.dumps(data, indent=2, ensure_ascii=False).split(f'"{mark}"')
        return "".join([first, *(_in_rows(table) + text for table, text in zip(tables, rest, strict=True)), "\n"])

    def weights(self) -> dict[str, str]:
        """The SHA-256 of each trained local model, by its name."""
        models = (site.tuning.model for site in self.call_sites)
        return {model.name: model.weights for model in models if model and model.weights}

    def fingerprint(self) -> str:
        """A hash of every tuning. Threads record it, so a program of version 1 keeps the one that it had."""
        entries: list[Any] = [self.graph_options] if self.graph_options else []
        for site in self.call_sites:
            parts = site.tuning.parts()
            instructions, demos = parts.pop("instructions", site.source["instructions"]), parts.pop("demos", None)
            entries.append([site.name, instructions, demos, *([parts] if parts else [])])
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:12]


def is_in_mlflow(source: object) -> bool:
    """Whether this names a run or a registered program. A file of the same name comes first."""
    pattern = r"(runs|models):/.+|[0-9a-f]{6,32}|[^/\\@]+@[\w-]+"
    return isinstance(source, str) and bool(re.fullmatch(pattern, source)) and not Path(source).is_file()


def _in_rows(table: list[Any]) -> str:
    rows = ",\n".join(f"{' ' * 12}{json.dumps(row, ensure_ascii=False)}" for row in table)
    return f"[\n{rows}\n{' ' * 10}]"


def _in_lines(part: dict[str, Any]) -> dict[str, Any]:
    """A line of instructions on each line of the file, for the sake of diffs."""
    text = part.get("instructions")
    return part | {"instructions": text.split("\n")} if text and "\n" in text else part


class _Version1Predictor(BaseModel, extra="allow"):
    name: str
    source_instructions: str | None
    instructions: str | None
    demos: list[dict[str, Any]]
    types: dict[str, str] | None

    def source(self) -> dict[str, Any]:
        types = self.types and {name: _with_bars(text) for name, text in self.types.items()}
        return {**(self.model_extra or {}), "types": types, "instructions": self.source_instructions}


def _with_bars(annotation: str) -> str:
    """Python wrote `Optional[X]` and `Union[X, Y]` before 3.14, and now writes `X | None` and `X | Y`."""
    tokens = re.findall(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\w*\[|, |\w+|.""", annotation, re.DOTALL)
    written, opened = [], [""]
    for token in tokens:
        if token.endswith(("[", "(")):
            opened.append(token)
        inside = opened.pop() if token in ("]", ")") and len(opened) > 1 else opened[-1]
        ending = {"Union[": "", "Optional[": " | None"}.get(inside)
        written.append(
            token if ending is None else {inside: "", "]": ending, ", ": " | ", "NoneType": "None"}.get(token, token)
        )
    return "".join(written)


class _Version1(BaseModel):
    nodes: list[str]
    node_sources: dict[str, str]
    predictors: list[_Version1Predictor]

    def migrated(self) -> dict[str, Any]:
        sites = [
            {
                "name": predictor.name,
                "library": "dspy",
                "source": predictor.source(),
                "tuning": {"instructions": predictor.instructions, "demos": predictor.demos},
            }
            for predictor in self.predictors
        ]
        return {"nodes": dict.fromkeys(self.nodes) | self.node_sources, "call_sites": sites}
