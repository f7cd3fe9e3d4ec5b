"""Mini DSPy, 1 of 3: a signature says what goes in and out; an adapter turns that into messages and reads the reply."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Values = Mapping[str, Any]

_TYPES = {"str": str, "int": int, "float": float, "bool": bool}
_TYPE_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "True or False"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ParseError(ValueError):
    """The reply does not hold the signature's outputs."""


@dataclass(frozen=True)
class Field:
    name: str
    kind: type = str
    description: str = ""
    choices: tuple[str, ...] = ()

    @property
    def allowed(self) -> str:
        """What a value may be, in the words that the model is told."""
        return " or ".join(self.choices) or _TYPE_WORDS[self.kind]

    def read(self, value: Any) -> Any:
        try:
            if self.choices:
                return {choice: choice for choice in self.choices}[str(value).strip("'\"")]
            if self.kind is bool:
                return {"true": True, "false": False}[str(value).strip().lower()]
            return self.kind(str(value))
        except KeyError, ValueError:
            raise ParseError(f"{self.name} should be {self.allowed}, not {value!r}.") from None


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    instructions: str

    @classmethod
    def parse(cls, text: str, instructions: str = "", **descriptions: str) -> Signature:
        """From text such as "context, question -> answer, confidence: float, tone: warm | cold"."""
        if text.count("->") != 1:
            raise ValueError(f'{text!r} needs one arrow, as in "question -> answer".')
        inputs, outputs = (tuple(_field(part, descriptions) for part in side.split(",")) for side in text.split("->"))
        if len({field.name for field in inputs + outputs}) < len(inputs + outputs):
            raise ValueError(f"{text!r} uses a name twice.")
        return cls(inputs, outputs, instructions or "Fill in what is asked for.")


def _field(text: str, descriptions: Mapping[str, str]) -> Field:
    name, _, kind = (part.strip() for part in text.partition(":"))
    if name.isidentifier() and "|" in kind:
        return Field(name, str, descriptions.get(name, ""), choices=tuple(part.strip() for part in kind.split("|")))
    if not name.isidentifier() or (kind or "str") not in _TYPES:
        raise ValueError(f"{text.strip()!r} is not a field. Write `name` or `name: TYPE`, with {', '.join(_TYPES)}.")
    return Field(name, _TYPES[kind or "str"], descriptions.get(name, ""))


class Adapter:
    """A prompt is a system message, an exchange for each demo, and the question. Subclasses give a reply's form."""

    fallback: Adapter | None = None  # Asks again, in its own format, when a reply does not parse.
    partial_demo = "(This example leaves some fields out.)\n"
    how_to_reply = ""

    def format(self, signature: Signature, demos: Sequence[Values], inputs: Values) -> list[Message]:
        def is_whole(demo: Values) -> bool:
            return all(demo.get(field.name) is not None for field in signature.inputs + signature.outputs)

        messages = [{"role": "system", "content": self.system(signature)}]
        for demo in sorted(demos, key=is_whole):
            given, wanted = _given(signature.inputs, demo), _given(signature.outputs, demo)
            # A row labelled with a final answer says nothing to a middle step, so that step's prompt leaves it out.
            if given and wanted:
                note = "" if is_whole(demo) else self.partial_demo
                messages.append({"role": "user", "content": note + self.question(given)})
                messages.append({"role": "assistant", "content": self.reply(wanted)})
        return [*messages, {"role": "user", "content": self.question(_given(signature.inputs, inputs))}]

    def system(self, signature: Signature) -> str:
        reads, writes = f"You read:\n{_listing(signature.inputs)}", f"You write:\n{_listing(signature.outputs)}"
        return "\n\n".join([signature.instructions, reads, writes, self.how_to_reply])

    def question(self, values: Values) -> str:
        return _tagged(values)

    def options(self, signature: Signature) -> dict[str, Any]:
        """What to send to the model beside the messages."""
        return {}

    def parse(self, signature: Signature, text: str) -> dict[str, Any]:
        found = self.find(text)
        if absent := [field.name for field in signature.outputs if found.get(field.name) is None]:
            raise ParseError(f"The reply has no {', '.join(absent)}: {text!r}")
        return {field.name: field.read(found[field.name]) for field in signature.outputs}

    def reply(self, values: Values) -> str:
        raise NotImplementedError

    def find(self, text: str) -> Values:
        raise NotImplementedError


class JSONAdapter(Adapter):
    how_to_reply = "Reply with one JSON object that has those names as its keys."

    def reply(self, values: Values) -> str:
        return json.dumps(values, ensure_ascii=False)

    def find(self, text: str) -> Values:
        try:
            return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
        except ValueError:
            return {}


class XMLAdapter(Adapter):
    """The default."""

    fallback: Adapter | None = JSONAdapter()
    how_to_reply = "Put each thing that you write between tags with its name, as in <colour>red</colour>."

    def reply(self, values: Values) -> str:
        return _tagged(values)

    def find(self, text: str) -> Values:
        return {name: value.strip() for name, value in re.findall(r"<(\w+)>(.*?)</\1>", text, re.DOTALL)}


class ShortAdapter(JSONAdapter):
    """The kit's format for small models: `name: value` lines in, JSON out, held to a schema by the server."""

    partial_demo = ""

    def system(self, signature: Signature) -> str:
        lines = [signature.instructions]
        for field in signature.inputs + signature.outputs:
            choices = f" One of: {', '.join(field.choices)}." if field.choices and field in signature.outputs else ""
            if note := (field.description + choices).strip():
                lines.append(f"{field.name}: {note}")
        return "\n".join(lines)

    def question(self, values: Values) -> str:
        return "\n".join(f"{name}: {value}" for name, value in values.items())

    def options(self, signature: Signature) -> dict[str, Any]:
        fields = {
            field.name: ({"enum": list(field.choices)} if field.choices else {}) | {"type": _JSON_TYPES[field.kind]}
            for field in signature.outputs
        }
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def _given(fields: Sequence[Field], values: Values) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields if field.name in values}


def _listing(fields: Sequence[Field]) -> str:
    return "\n".join(f"- {field.name} ({field.allowed}) {field.description}".strip() for field in fields)


def _tagged(values: Values) -> str:
    return "\n".join(f"<{name}>{value}</{name}>" for name, value in values.items())
