"""Values in a history. Small JSON stays as it is, so that Temporal's UI can show it and its command can send it."""

import base64
import json
from contextlib import suppress
from typing import Any

from kit.errors import KitError
from kit.runtime.checkpoints.errors import Unstorable
from kit.temporal.payloads import LARGEST, holds_credential, pack, unpack

_MARK = "$kit"
_ORDER = "$keys"  # Temporal's converter sorts keys, and a prompt or a seed may depend on their order.
_LONGEST_READABLE = 16_000


def seal(value: Any, what: str) -> Any:
    with suppress(TypeError, ValueError):
        if _is_json(value) and len(json.dumps(value, allow_nan=False)) <= _LONGEST_READABLE:
            return _with_order(value)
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
    if isinstance(sealed, list):
        return [unseal(item) for item in sealed]
    if not isinstance(sealed, dict):
        return sealed
    if _MARK in sealed:
        return unpack(base64.b64decode(sealed[_MARK]))
    return {key: unseal(sealed[key]) for key in sealed.get(_ORDER, sealed)}


def _with_order(value: Any) -> Any:
    if isinstance(value, dict):
        order = {} if list(value) == sorted(value) else {_ORDER: list(value)}
        return {key: _with_order(item) for key, item in value.items()} | order
    return [_with_order(item) for item in value] if isinstance(value, list) else value


def _is_json(value: Any, depth: int = 0) -> bool:
    if type(value) is dict:
        plain_keys = all(type(key) is str and key not in (_MARK, _ORDER) for key in value)
        return plain_keys and _is_json(list(value.values()), depth)
    if type(value) is list:
        return depth < 32 and all(_is_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, float, bool)
