"""Mini DSPy, 1 of 3: a signature says what goes in and out; an adapter turns that into messages and reads the reply.

The wording of the prompts is DSPy's (MIT licence), so that both can be shown to send the same bytes.
"""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Values = Mapping[str, Any]

_TYPES = {"str": str, "int": int, "float": float, "bool": bool}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ParseError(ValueError):
    """The reply does not hold the signature's outputs."""


@dataclass(frozen=True)
class Field:
    name: str
    kind: type = str
    description: str = ""
    alias: str = ""
    choices: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """What the model is told that the field is called."""
        return self.alias or self.name

    @property
    def type_name(self) -> str:
        return f"Literal[{', '.join(map(repr, self.choices))}]" if self.choices else self.kind.__name__

    def read(self, value: Any) -> Any:
        try:
            if self.choices:
                return {choice: choice for choice in self.choices}[str(value).strip("'\"")]
            if self.kind is bool:
                return {"true": True, "false": False}[str(value).strip().lower()]
            return self.kind(str(value))
        except KeyError, ValueError:
            raise ParseError(f"{self.name} should be of type {self.type_name}, not {value!r}.") from None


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
        given, wanted = (", ".join(f"`{field.name}`" for field in side) for side in (inputs, outputs))
        return cls(inputs, outputs, instructions or f"Given the fields {given}, produce the fields {wanted}.")


def _field(text: str, descriptions: Mapping[str, str]) -> Field:
    name, _, kind = (part.strip() for part in text.partition(":"))
    if name.isidentifier() and "|" in kind:
        return Field(name, str, descriptions.get(name, ""), choices=tuple(part.strip() for part in kind.split("|")))
    if not name.isidentifier() or (kind or "str") not in _TYPES:
        raise ValueError(f"{text.strip()!r} is not a field. Write `name` or `name: TYPE`, with {', '.join(_TYPES)}.")
    return Field(name, _TYPES[kind or "str"], descriptions.get(name, ""))


class Adapter:
    """A prompt is a system message, an exchange for each demo, and the question. Subclasses give the wording."""

    fallback: Adapter | None = None  # Asks again, in its own format, when a reply does not parse.
    partial_demo = "This is an example of the task, though some input or output fields are not supplied.\n\n"
    missing = "Not supplied for this particular example. "

    def format(self, signature: Signature, demos: Sequence[Values], inputs: Values) -> list[Message]:
        def is_whole(demo: Values) -> bool:
            return all(demo.get(field.name) is not None for field in signature.inputs + signature.outputs)

        messages = [{"role": "system", "content": self.system(signature)}]
        for demo in sorted(demos, key=is_whole):
            # A row labelled with a final answer says nothing to a middle step, so that step's prompt leaves it out.
            if _given(signature.inputs, demo) and _given(signature.outputs, demo):
                question = ("" if is_whole(demo) else self.partial_demo) + self.question(signature, demo)
                messages.append({"role": "user", "content": question.strip()})
                messages.append({"role": "assistant", "content": self.reply(signature, demo)})
        return [*messages, {"role": "user", "content": self.question(signature, inputs) + self.reminder(signature)}]

    def system(self, signature: Signature) -> str:
        objective = "".join(f"\n        {line}" for line in textwrap.dedent(signature.instructions).splitlines())
        return (
            f"Your input fields are:\n{_listing(signature.inputs)}\n"
            f"Your output fields are:\n{_listing(signature.outputs)}\n"
            f"{self.structure(signature)}\n"
            f"In adhering to this structure, your objective is: {objective}"
        )

    def options(self, signature: Signature) -> dict[str, Any]:
        """What to send to the model beside the messages."""
        return {}

    def parse(self, signature: Signature, text: str) -> dict[str, Any]:
        found = self.find(signature, text)
        if absent := [field.label for field in signature.outputs if found.get(field.label) is None]:
            raise ParseError(f"The reply has no {', '.join(absent)}: {text!r}")
        return {field.name: field.read(found[field.label]) for field in signature.outputs}

    def structure(self, signature: Signature) -> str:
        raise NotImplementedError

    def question(self, signature: Signature, values: Values) -> str:
        raise NotImplementedError

    def reminder(self, signature: Signature) -> str:
        raise NotImplementedError

    def reply(self, signature: Signature, values: Values) -> str:
        raise NotImplementedError

    def find(self, signature: Signature, text: str) -> Values:
        raise NotImplementedError


class JSONAdapter(Adapter):
    def structure(self, signature: Signature) -> str:
        inputs = self.question(signature, {field.name: _blank(field, note=False) for field in signature.inputs})
        outputs = self.reply(
            signature, {field.name: _blank(field, note=field.type_name != "str") for field in signature.outputs}
        )
        return (
            "All interactions will be structured in the following way, with the appropriate values filled in.\n\n"
            f"Inputs will have the following structure:\n\n{inputs}\n\n"
            f"Outputs will be a JSON object with the following fields.\n\n{outputs}"
        )

    def question(self, signature: Signature, values: Values) -> str:
        given = _given(signature.inputs, values).items()
        return "\n\n".join(f"[[ ## {label} ## ]]\n{value}" for label, value in given)

    def reminder(self, signature: Signature) -> str:
        def named(field: Field) -> str:
            typed = f" (must be formatted as a valid Python {field.type_name})"
            return f"`{field.label}`" + (typed if field.type_name != "str" or field.alias else "")

        order = ", then ".join(map(named, signature.outputs))
        return f"\n\nRespond with a JSON object in the following order of fields: {order}."

    def reply(self, signature: Signature, values: Values) -> str:
        filled = {field.label: values.get(field.name, self.missing) for field in signature.outputs}
        return json.dumps(filled, indent=2, ensure_ascii=False)

    def find(self, signature: Signature, text: str) -> Values:
        try:
            return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
        except ValueError:
            return {}


class XMLAdapter(Adapter):
    """DSPy's default."""

    fallback: Adapter | None = JSONAdapter()

    def structure(self, signature: Signature) -> str:
        blanks = {field.label: _blank(field, note=bool(field.choices)) for field in signature.outputs}
        return f"Output format (replace placeholders):\n{_tagged(blanks)}"

    def question(self, signature: Signature, values: Values) -> str:
        return _tagged(_given(signature.inputs, values))

    def reminder(self, signature: Signature) -> str:
        return (
            f"\n\n{self.structure(signature)}\n\nUse this format for text outputs. Put field tags on separate lines. "
            "Write string values literally, without XML or JSON escaping."
        )

    def reply(self, signature: Signature, values: Values) -> str:
        return _tagged({field.label: values.get(field.name, self.missing) for field in signature.outputs})

    def find(self, signature: Signature, text: str) -> Values:
        return {label: value.strip() for label, value in re.findall(r"<(\w+)>(.*?)</\1>", text, re.DOTALL)}


class ShortAdapter(JSONAdapter):
    """The kit's format for small models: `name: value` lines in, JSON out, held to a schema by the server."""

    partial_demo = ""

    def system(self, signature: Signature) -> str:
        lines = [signature.instructions]
        for field in signature.inputs + signature.outputs:
            choices = f" One of: {', '.join(field.choices)}." if field.choices and field in signature.outputs else ""
            if note := (field.description + choices).strip():
                lines.append(f"{field.label}: {note}")
        return "\n".join(lines)

    def question(self, signature: Signature, values: Values) -> str:
        return "\n".join(f"{label}: {value}" for label, value in _given(signature.inputs, values).items())

    def reminder(self, signature: Signature) -> str:
        return ""

    def reply(self, signature: Signature, values: Values) -> str:
        return json.dumps(_given(signature.outputs, values), ensure_ascii=False)

    def options(self, signature: Signature) -> dict[str, Any]:
        fields = {
            field.label: ({"enum": list(field.choices)} if field.choices else {}) | {"type": _JSON_TYPES[field.kind]}
            for field in signature.outputs
        }
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def _given(fields: Sequence[Field], values: Values) -> dict[str, Any]:
    return {field.label: values[field.name] for field in fields if field.name in values}


def _listing(fields: Sequence[Field]) -> str:
    lines = (f"{n}. `{field.label}` ({field.type_name}): {field.description}" for n, field in enumerate(fields, 1))
    return "\n".join(lines).strip()


def _tagged(values: Values) -> str:
    return "\n\n".join(f"<{label}>\n{value}\n</{label}>" for label, value in values.items())


def _blank(field: Field, note: bool) -> str:
    rule = "be True or False" if field.kind is bool else f"be a single {field.kind.__name__} value"
    if field.choices:
        rule = f"exactly match (no extra characters) one of: {'; '.join(field.choices)}"
    return f"{{{field.label}}}" + (f"        # note: the value you produce must {rule}" if note else "")
