"""Grammars that hold a model to one field of a JSON object, and to the comma or brace after it."""

import json
from functools import lru_cache
from typing import Any

Schema = dict[str, Any]

PROSE = r"root ::= [^{`\x00-\x20] [^\x00]*"

_ANNOTATIONS = {"title", "description", "default", "desc", "prefix", "__dspy_field_type"}
_CHARACTER = r'[^"\\\x7F\x00-\x1F] | "\\" ["\\nrt]'
_SHORT_STRING, _SHORT_LIST, _SHORT_NUMBER = 60, 3, 10**15
# The layout of `json.dumps`, as in the demos. A keyword that cannot be enforced is skipped, not the whole schema.
_GUIDANCE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
    "lenient": True,
}


def fits(value: Any, schema: Schema) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry  # An empty one, or a `$ref` to an address would be fetched.
    from referencing.exceptions import Unresolvable

    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)
    except Unresolvable:
        return False


def is_free_text(schema: Schema) -> bool:
    return {name: value for name, value in schema.items() if name not in _ANNOTATIONS} == {"type": "string"}


def labels_of(schema: Schema) -> list[str] | None:
    labels = schema.get("enum")
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def text_grammar(closer: str) -> str:
    """The rest of a string whose opening quote is in the prompt."""
    return f"root ::= ({_CHARACTER})* {_literal(chr(34) + closer)}"


def choice_grammar(choices: tuple[str, ...]) -> str:
    return "root ::= " + " | ".join(map(_literal, choices))


@lru_cache(maxsize=64)
def giveaways(choices: tuple[str, ...]) -> dict[str, str]:
    """Each choice by its shortest beginning that occurs in no other. Once that is written, the rest is known."""
    found = {}
    for choice in choices:
        others = "\n".join(other for other in choices if other != choice)
        beginnings = (choice[:length] for length in range(1, len(choice) + 1))
        if giveaway := next((beginning for beginning in beginnings if beginning not in others), None):
            found[giveaway] = choice
    return found


def value_grammar(schema: Schema, definitions: Schema, *closers: str, short: bool = False) -> str:
    """Any value, through the llguidance library inside llama.cpp. `short` bounds every string, list and integer."""
    whole = {**schema, "$defs": definitions}
    whole = {**(_shortened(whole) if short else whole), "x-guidance": _GUIDANCE}
    ending = f"({' | '.join(map(_literal, closers))})" if any(closers) else ""
    return f'%llguidance {{}}\nstart: " "? value {ending}\nvalue: %json {json.dumps(whole)}'


def _literal(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _shortened(node: Any) -> Any:
    if isinstance(node, list):
        return [_shortened(item) for item in node]
    if not isinstance(node, dict) or "enum" in node or "const" in node:
        return node
    node = {name: _shortened(value) for name, value in node.items()}
    match node.get("type"):
        case "string" if not {"format", "pattern"} & node.keys():
            node["maxLength"] = max(node.get("minLength", 0), min(node.get("maxLength", _SHORT_STRING), _SHORT_STRING))
        case "array" if "prefixItems" not in node:
            node["maxItems"] = max(node.get("minItems", 0), min(node.get("maxItems", _SHORT_LIST), _SHORT_LIST))
        case "object" if "properties" not in node:
            node.setdefault("maxProperties", max(node.get("minProperties", 0), _SHORT_LIST))
        case "object":
            node.setdefault("additionalProperties", False)
        case "integer":
            node = {"minimum": -_SHORT_NUMBER, "maximum": _SHORT_NUMBER, **node}
    return node
