"""Values as text that every store accepts."""

import json
from typing import Any

from kit.values import plain


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except TypeError, ValueError:  # It holds itself, or has keys that JSON lacks.
        return json.dumps(str(value), ensure_ascii=False)


def storable(text: str) -> str:
    """Half an emoji, as a cut reply may end, has no UTF-8 form."""
    return text if text.isascii() else text.encode(errors="replace").decode()
