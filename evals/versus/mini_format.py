"""The minis' prompt format as an adapter for real DSPy, so that the two can be held to the same bytes.

It shares no code with the minis. DSPy still picks and orders the demos, builds the messages and converts the values.
"""

import json
import re
from typing import Any, get_args

import dspy

_TYPE_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "True or False"}


class JSONFormat(dspy.Adapter):
    how_to_reply = "Reply with one JSON object that has those names as its keys."

    def format_system_message(self, signature: Any) -> str:
        reads, writes = _listing(signature.input_fields), _listing(signature.output_fields)
        return f"{signature.instructions}\n\nYou read:\n{reads}\n\nYou write:\n{writes}\n\n{self.how_to_reply}"

    def format_user_message_content(self, signature: Any, inputs: dict[str, Any], prefix: str = "", **_: Any) -> str:
        note = "(This example leaves some fields out.)\n" if prefix else ""
        return note + in_tags({name: inputs[name] for name in signature.input_fields if name in inputs})

    def format_assistant_message_content(self, signature: Any, outputs: dict[str, Any], **_: Any) -> str:
        return self.write({name: outputs[name] for name in signature.output_fields if name in outputs})

    def write(self, values: dict[str, Any]) -> str:
        return json.dumps(values, ensure_ascii=False)

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return dspy.JSONAdapter().parse(signature, completion)


class TagFormat(JSONFormat):
    """With `retries`, a reply that does not parse is asked for again as JSON."""

    how_to_reply = "Put each thing that you write between tags with its name, as in <colour>red</colour>."

    def __init__(self, retries: bool = True) -> None:
        super().__init__()
        self.retries = retries

    def __call__(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        try:
            return super().__call__(*args, **kwargs)
        except dspy.AdapterParseError:
            if not self.retries:
                raise
        return JSONFormat()(*args, **kwargs)

    def write(self, values: dict[str, Any]) -> str:
        return in_tags(values)

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return super().parse(signature, json.dumps(from_tags(completion)))


def in_tags(values: dict[str, Any]) -> str:
    return "\n".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def from_tags(text: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r"<(\w+)>(.*?)</\1>", text, re.DOTALL)}


def description(name: str, field: Any) -> str:
    """Without the placeholder that DSPy gives a field that has none."""
    return field.json_schema_extra["desc"].removeprefix(f"${{{name}}}")


def _listing(fields: dict[str, Any]) -> str:
    def line(name: str, field: Any) -> str:
        allowed = " or ".join(get_args(field.annotation)) or _TYPE_WORDS[field.annotation]
        return f"- {name} ({allowed}) {description(name, field)}".strip()

    return "\n".join(line(name, field) for name, field in fields.items())
