"""A row's input, label and output, each as a short text for a table or a preview."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kit.evaluation.formats.common import match_key
from kit.evaluation.rows import Row
from kit.values import plain


def input_text(row: Row) -> str:
    return _text(dict(row.example.inputs().items()))


def label_text(row: Row) -> str:
    labels = dict(row.example.labels().items())
    return _text(_among(labels, list(row.outputs)) or labels)


def output_text(row: Row, fields: Sequence[str] = ()) -> str:
    """What was graded: the `fields` that the metric reads, or else those that have a label, or else all."""
    if row.error:
        return row.cause
    outputs = row.outputs
    read = [field.partition(".")[0] for field in fields]
    graded = _among(outputs, read) or _among(outputs, list(row.example.labels().keys()))
    return _text(graded or _among(outputs, ["messages"]) or outputs)


def _among(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    wanted = set(map(match_key, names))
    return {name: value for name, value in values.items() if match_key(name) in wanted}


def _text(values: Mapping[str, Any]) -> str:
    texts = {name: _one(plain(value)) for name, value in values.items()}
    return next(iter(texts.values())) if len(texts) == 1 else "; ".join(f"{k}: {v}" for k, v in texts.items())


def _one(value: Any) -> str:
    """Of a conversation, the last message, after any tool calls."""
    if isinstance(value, list) and value and all(isinstance(each, dict) and "content" in each for each in value):
        calls = [call for message in value for call in message.get("tool_calls") or () if isinstance(call, dict)]
        called = [f"{call['name']}({_one(call.get('args', {}))})" for call in calls if "name" in call]
        return " → ".join(filter(None, [*called, _one(value[-1]["content"] or "")]))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
