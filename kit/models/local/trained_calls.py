"""Tool calls as a trained model writes them: a line for the tool, and a line for each argument.

Text goes unquoted, so it has the same tokens as in the request that it is copied from, and a call has a third fewer.
"""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from dspy import lm15

from kit.models.local import tools
from kit.models.local.decoding import Reply
from kit.models.local.grammar import Schema, fits

MARK = "::"
_MOST_CALLS_A_TURN = 16


def written(name: str, arguments: Mapping[str, Any], schema: Schema) -> str:
    lines = [MARK + name]
    for key, value in arguments.items():
        is_bare = isinstance(value, str) and value and value.isprintable() and value == value.strip()
        is_bare = is_bare and _value(value, schema, key) == value
        lines.append(f"{key}: {value if is_bare else json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)


def arguments_in(lines: list[str], schema: Schema) -> dict[str, Any]:
    pairs = (line.partition(": ") for line in lines)
    return {key: _value(text.strip(), schema, key) for key, colon, text in pairs if colon}


def write_calls(reply: Reply, request: lm15.Request, small: bool) -> Iterator[Any]:
    """As `tools.write_call`, but left free, since a grammar would override the order of arguments that was learnt."""
    (offered, required), made, text = tools.offered(request), tools.calls_this_turn(request), ""
    if not offered or (len(made) >= _MOST_CALLS_A_TURN and not required):
        return
    reply.text = MARK if required else ""
    with closing(reply.draft()) as pieces:
        for piece in pieces:
            if not MARK.startswith((reply.text + (text := text + piece))[: len(MARK)]):
                break
            yield ""
    before, *blocks = f"\n{reply.text}{text}".split(f"\n{MARK}")
    was_cut, new = reply.cut_short, []
    for block in () if before else blocks:
        first, *lines = block.split("\n")
        [name] = difflib.get_close_matches(first.strip(), offered, n=1, cutoff=0)
        schema = tools.schema_of(offered[name])
        arguments = arguments_in(lines, schema)
        if not schema["additionalProperties"]:
            arguments = {key: value for key, value in arguments.items() if key in schema.get("properties", {})}
        if (was_cut and block is blocks[-1]) or not fits(arguments, schema):
            reply.text = opening = f"{MARK}{name}\n"
            yield from ("" for _ in reply.write_value(schema, schema.get("$defs", {}), "", reply.max_tokens))
            arguments = json.loads(reply.text.removeprefix(opening))
        if (name, arguments) not in new and (required or (name, arguments) not in made):
            new.append((name, arguments))
    reply.text, reply.cut_short = "", False
    yield from (tools.as_delta(request, *call, index) for index, call in enumerate(new))


def _value(text: str, schema: Schema, key: str) -> Any:
    field = schema.get("properties", {}).get(key)
    if text.startswith('"') or not (isinstance(field, dict) and field.get("type") == "string"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text
