"""Journals a node's model calls, so that a resume neither pays for them again nor gets a different draft."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from kit.runtime.tools.attempt import Attempt, current_attempt

Completions = list[dict[str, Any]]


def journalled(adapter: Any) -> Any:
    attempt = current_attempt()
    return _JournalledAdapter(adapter, attempt) if attempt else adapter


def chat_entry(describe: Callable[[], Any]) -> _ChatEntry | None:
    attempt = current_attempt()
    return _ChatEntry(attempt, attempt.name_call("chat", describe())) if attempt else None


@dataclass
class _ChatEntry:
    """Serves one call of a LangChain chat model."""

    attempt: Attempt
    key: str

    def recall(self) -> Any:
        return (self.attempt.recall(self.key) or {}).get("replies")

    def note(self, replies: Any) -> None:
        self.attempt.note(self.key, lambda: {"replies": replies})


class _JournalledAdapter:
    """Serves one prediction."""

    def __init__(self, adapter: Any, attempt: Attempt) -> None:
        self._adapter, self._attempt = adapter, attempt

    def __call__(self, lm: Any, **request: Any) -> Completions:
        return self._recall(lm, request) or self._note(self._adapter(lm, **request))

    async def acall(self, lm: Any, **request: Any) -> Completions:
        return self._recall(lm, request) or self._note(await self._adapter.acall(lm, **request))

    def _recall(self, lm: Any, request: dict[str, Any]) -> Completions:
        signature = self._signature = request["signature"]
        self._key = self._attempt.name_call(lm.model, signature.instructions, [*signature.fields], request["inputs"])
        entry = self._attempt.recall(self._key)
        return _loaded(signature, entry["completions"]) if entry else []

    def _note(self, completions: Completions) -> Completions:
        self._attempt.note(self._key, partial(_entry, self._signature, copy.deepcopy(completions)))
        return completions


def _entry(signature: Any, completions: Completions) -> dict[str, Any]:
    """Nothing, when the outputs would not come back as they are: the model is then asked again."""
    try:
        dumped = [
            {name: _type(signature, name).dump_json(value, round_trip=True) for name, value in completion.items()}
            for completion in completions
        ]
        return {"completions": dumped} if _loaded(signature, dumped) == completions else {}
    except TypeError, ValueError:
        return {}


def _loaded(signature: Any, dumped: list[dict[str, bytes]]) -> Completions:
    return [
        {name: _type(signature, name).validate_json(text, by_name=True) for name, text in completion.items()}
        for completion in dumped
    ]


def _type(signature: Any, name: str) -> TypeAdapter[Any]:
    field = signature.output_fields.get(name)
    return TypeAdapter(field.annotation if field else Any)
