"""Values in a history. Small JSON stays as it is, so that Temporal's UI can show it and its command can send it."""

import base64
import json
from contextlib import suppress
from typing import Any

from kit.errors import KitError
from kit.runtime.checkpoints.errors import Unstorable
from kit.temporal.payloads import LARGEST, holds_credential, pack, unpack

_MARK = "$kit"
_LONGEST_READABLE = 16_000


def seal(value: Any, what: str) -> Any:
    with suppress(TypeError, ValueError):
        if _is_json(value) and len(json.dumps(value, allow_nan=False)) <= _LONGEST_READABLE:
            return value
    if len(packed := pack(value)) > LARGEST:
        raise KitError(
            f"{what} takes {len(packed):,} bytes compressed, and a Temporal payload holds {LARGEST:,}. "
            "Keep large values in a store or a file, and only their names in the state."
        )
    return {_MARK: base64.b64encode(packed).decode()}


def seal_news(value: Any, what: str) -> Any:
    """`seal` for a value that the history has not held before."""
    try:
        secret = holds_credential(value)
    except Unstorable as error:
        raise KitError(f"{what} cannot be kept in a history. {error}") from None
    if secret:
        raise KitError(
            f"{what} holds what looks like a credential, and a Temporal history would keep it. Read keys from the "
            "worker's environment inside the node, or mask the text with kit.redaction.redact."
        )
    return seal(value, what)


def unseal(sealed: Any) -> Any:
    return unpack(base64.b64decode(sealed[_MARK])) if isinstance(sealed, dict) and _MARK in sealed else sealed


def _is_json(value: Any, depth: int = 0) -> bool:
    if depth > 32:
        return False
    if type(value) is dict:
        # Temporal's converter sorts keys, and a prompt may show a dict in its own order. The state's keys have none.
        in_order = all(type(key) is str for key in value) and (depth == 0 or list(value) == sorted(value))
        return in_order and _MARK not in value and all(_is_json(item, depth + 1) for item in value.values())
    if type(value) is list:
        return all(_is_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, float, bool)
