"""A row's input, label and output, each as a short text for a table or a preview."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from kit.evaluation.formats.common import match_key
from kit.evaluation.rows import Row
from kit.redaction import redact_value
from kit.values import plain


def input_text(row: Row) -> str:
    return _text(dict(row.example.inputs().items()))


def label_text(row: Row) -> str:
    labels = dict(row.example.labels().items())
    return _text(_among(labels, row.outputs) or labels)


def output_text(row: Row) -> str:
    return row.cause if row.error else _text(graded_outputs(row))


def graded_outputs(row: Row) -> dict[str, Any]:
    """The outputs that the metric is known to read, or else those that have a label, or the messages, or all."""
    outputs = row.outputs
    choices = (row.graded_fields, row.example.labels().keys(), ["messages"])
    return next(filter(None, (_among(outputs, names) for names in choices)), outputs)


def _among(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    wanted = {match_key(name.partition(".")[0]) for name in names}
    return {name: value for name, value in values.items() if match_key(name) in wanted}


def _text(values: Mapping[str, Any]) -> str:
    """Masked while each value still has its name, which may say that it is a secret."""
    texts = {name: _one(value) for name, value in redact_value(plain(values)).items()}
    return next(iter(texts.values())) if len(texts) == 1 else "; ".join(f"{k}: {v}" for k, v in texts.items())


def _one(value: Any) -> str:
    """Of a conversation, the last message, after any tool calls."""
    if isinstance(value, list) and value and all(isinstance(each, dict) and "content" in each for each in value):
        calls = [call for message in value for call in message.get("tool_calls") or () if isinstance(call, dict)]
        called = [f"{call['name']}({_one(call.get('args', {}))})" for call in calls if "name" in call]
        return " → ".join(filter(None, [*called, _one(value[-1]["content"] or "")]))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
