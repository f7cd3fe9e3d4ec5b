"""The text by which a demo or a call is compared: what varies from call to call, without the prompt around it.

It is worked out from saved data alone, so that a loaded program finds the same neighbours as the tested one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kit.bridge.tuning import Demo, Pool
from kit.private.predictors import serialize_for_json
from kit.values import digest

SHORTEST_AFFIX = 30  # Characters of an instruction that shares a line with a value.
_DATES = re.compile(
    r"\d+(?:st|nd|rd|th)?|\b(?:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|[ap]m"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)(?:[a-z]*day)?)\b|\s"
)


class Query(NamedTuple):
    text: str
    edited: bool = False  # The rest of the prompt is not as it was for the pool.
    partial: bool = False  # The call holds more than the text: earlier turns, tool results or media.


def normalized(text: str) -> str:
    return " ".join(text.casefold().split())


def text_of(values: Mapping[str, Any], fields: Sequence[str]) -> str:
    """Of a dialogue, only the user's last turn counts."""
    if not fields:
        request = str(values.get("request", ""))
        return f"\n{request}".rpartition("\nUser: ")[2] if is_dialogue(values) else request
    given = (serialize_for_json(values[name]) for name in fields if values.get(name) is not None)
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in given)


def is_dialogue(demo: Mapping[str, Any]) -> bool:
    return bool(re.search(r"(?m)^(?:Assistant|Tool result): ", str(demo.get("request"))))


def line_key(line: str) -> str:
    """The same on any day, for a line that holds the date."""
    return digest(_DATES.sub("", line.casefold()), 8)


def field_key(values: Demo, name: str) -> str:
    return digest([name, text_of(values, [name])], 8)


def of_predictor(pool: Pool, inputs: dict[str, Any]) -> Query:
    others = {field_key(inputs, name) for name in inputs.keys() - pool.fields if inputs[name] is not None}
    return Query(text_of(inputs, pool.fields), partial=others != set(pool.constant))


def of_chat(pool: Pool, site: Any, messages: Sequence[Any]) -> Query:
    lines = [(at, each.type, line) for at, each in enumerate(messages) for line in str(each.text).splitlines()]
    keys, constant = [line_key(line) for _, _, line in lines], set(pool.constant)
    rest = [line for line, key in zip(lines, keys, strict=True) if key not in constant and line[2].strip()]
    last = max((at for at, each in enumerate(messages) if each.type == "human"), default=-1)
    used = [line for line in rest if line[0] == last or (site.system_varies and line[1] == "system")]
    text = "\n".join(line for _, _, line in used or rest or [each for each in lines if each[0] == last])
    instructions = [line for line in (site.instructions or "").splitlines() if "[REDACTED]" not in line]
    for affix in (line for line in instructions if len(line) >= SHORTEST_AFFIX):
        text = text.strip().removeprefix(affix).removesuffix(affix)
    whole = "\n".join(line for _, _, line in lines)
    lost = not constant <= set(keys) or any(line not in whole for line in instructions)
    added = not site.system_varies and any(role == "system" for _, role, _ in rest)
    has_more = any(role in ("ai", "tool") for _, role, _ in rest) or any(map(_has_more_than_text, messages))
    return Query(text.strip(), edited=lost or added, partial=has_more)


def _has_more_than_text(message: Any) -> bool:
    return any(block["type"] != "text" for block in message.content_blocks)
