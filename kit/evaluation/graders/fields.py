"""Reading a field of the final state, or a label of an example, by its name or its dotted path."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dspy
from langchain_core.messages import AIMessage, BaseMessage

from kit.evaluation.formats.common import match_key
from kit.evaluation.graders.matching import structured
from kit.evaluation.metric import MetricError, UnsetField

Label = Callable[[dspy.Example], Any]
Expected = str | Label
"""The name of the column that holds the label, or a function from the example to the label."""

MISSING: Any = object()
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant"}
_ROLES |= {"system": "system", "developer": "system", "tool": "tool"}
_MESSAGE_KEYS = {*AIMessage.model_fields, "role", "tool_call_id", "artifact", "status", "refusal", "annotations"}


class MissingLabel(MetricError):
    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def lookup(value: Any, path: str) -> Any:
    """What a path such as `order.items.0` leads to, or `MISSING`. A key may itself hold dots."""
    if (found := _child(value, path)) is not MISSING:
        return found
    for dot in re.finditer(r"\.", path):
        if (parent := _child(value, path[: dot.start()])) is not MISSING:
            return lookup(parent, path[dot.end() :])
    return MISSING


def label_reader(expected: Expected | None, field: str = "") -> Label:
    """With no `expected`, the label's column is named as the field, or as the last part of its path."""
    if callable(expected):
        return expected
    names = [expected] if expected else [field, field.rpartition(".")[2]]

    def read(example: dspy.Example) -> Any:
        for name in names:
            if (label := lookup(example, name)) is not MISSING:
                return label
        columns = ", ".join(example.keys())
        mend = "Name the label's column with `expected=`, or as --metric exact:FIELD=COLUMN."
        raise MissingLabel(f"The example has no {names[-1]!r}, only: {columns}. {mend}", names[-1])

    return read


def output(prediction: Any, field: str, *, may_be_none: bool = False) -> Any:
    """A field of the final state. Of a conversation, that is the text of its last message."""
    value = lookup(prediction, field)
    if value is MISSING or (value is None and not may_be_none):
        parent, holder = field, MISSING
        while parent and (holder is MISSING or holder is None):
            parent = parent.rpartition(".")[0]
            holder = structured(lookup(prediction, parent)) if parent else prediction
        fields = holder.items() if isinstance(holder, Mapping | dspy.Example) else ()
        names = [f"{parent}.{name}".lstrip(".") for name, held in fields if held is not None]
        raise UnsetField(f"The run did not set {field!r}. It set: {', '.join(names) or parent or 'nothing'}.", field)
    return last_text(value)


def last_text(value: Any) -> Any:
    """The text of a message, or of a conversation's last one. Any other value as it is."""
    found = turns(value)
    return found[-1][1] if found else value


def turns(value: Any) -> list[tuple[str, str]]:
    """The role and text of each message, in any of the forms that LangChain takes. Empty for any other value."""
    parsed = structured(value) if isinstance(value, str) else value
    if isinstance(parsed, list | tuple) and parsed and _turn(parsed[-1]):
        return [_turn(turn) or ("user", str(turn)) for turn in parsed]
    single = _turn(parsed) if isinstance(parsed, BaseMessage | Mapping) else None
    return [single] if single else []


def _turn(message: Any) -> tuple[str, str] | None:
    if isinstance(message, BaseMessage):
        return _ROLES.get(getattr(message, "role", message.type), "assistant"), str(message.text)
    if isinstance(message, Mapping) and "content" in message and message.keys() <= _MESSAGE_KEYS:
        message = message.get("role", message.get("type")), message["content"] or ""
    if isinstance(message, list | tuple) and len(message) == 2:
        role, content = message
        if isinstance(role, str) and role in _ROLES and isinstance(content, str | list):
            return _ROLES[role], str(AIMessage.model_construct(content=content).text)
    return None


def _child(parent: Any, name: str) -> Any:
    if isinstance(parent, str):
        parent = structured(parent)
    if isinstance(parent, Mapping | dspy.Example):
        keys = [name] if name in parent else [key for key in parent.keys() if match_key(str(key)) == match_key(name)]  # noqa: SIM118
        return parent[keys[0]] if keys else MISSING
    if isinstance(parent, Sequence) and re.fullmatch(r"-?\d+", name):
        return parent[int(name)] if not isinstance(parent, str) and -len(parent) <= int(name) < len(parent) else MISSING
    found = getattr(parent, name, MISSING)
    return MISSING if callable(found) and not isinstance(found, str) else found
