"""What crosses between processes: the checkpointer's encoding, compressed. Nothing is pickled."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import dspy
import zstandard
from dspy.adapters.utils import serialize_for_json

from kit.errors import KitError
from kit.redaction import is_secret_field, redact
from kit.runtime.checkpoints.classes import find_class
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.runtime.checkpoints.errors import Unstorable
from kit.values import plain

VERSION = 1
LARGEST = 1_400_000  # Temporal refuses a payload of 2 MiB, and base64 adds a third.
# Any long stretch of base64, such as an image, holds something that is shaped like a key.
_BLOB = re.compile(r"(?<![\w+/=-])[\w+/=-]{2000,}", re.ASCII)


def pack(value: Any) -> bytes:
    # Workflows pack too, and Temporal fails one that computes for two seconds. lzma is too slow for that.
    return bytes([VERSION]) + zstandard.compress(encode(value))


def unpack(data: bytes) -> Any:
    if data[0] > VERSION:
        raise KitError(f"A payload has format {data[0]}, and this kit reads {VERSION}. Upgrade the kit here.")
    return decode(zstandard.decompress(data[1:]))


def holds_credential(value: Any) -> bool:
    """Whether a trace would mask any of it. Text is looked for in the very bytes that would be stored."""
    stored = _BLOB.sub(" ", encode(value).decode(errors="replace"))
    return "SecretStr" in stored or "SecretBytes" in stored or redact(stored) != stored or _masks_a_field(plain(value))


def _masks_a_field(value: Any) -> bool:
    if isinstance(value, dict):
        return any(is_secret_field(name, item) or _masks_a_field(item) for name, item in value.items())
    return isinstance(value, list) and any(map(_masks_a_field, value))


def travels(value: Any) -> bool:
    """Whether another process can rebuild the value. It cannot find a class that was defined in a function."""
    try:
        return b"<locals>" not in encode(value)
    except Unstorable:
        return False


def portable(value: Any) -> Any:
    """The value, with whatever cannot travel in the form that a saved program gives it."""
    if travels(value):
        return value
    if isinstance(value, dspy.History):
        return value.model_copy(update={"messages": portable(value.messages)})
    if isinstance(value, dspy.Example):
        return type(value)({name: portable(item) for name, item in value.items()})
    if isinstance(value, dict):
        return {key if travels(key) else str(key): portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(portable, value))
    return serialize_for_json(value)


class Raised(NamedTuple):
    """An exception, as far as it can travel."""

    module: str
    name: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        return cls(type(error).__module__, type(error).__qualname__, redact(str(error))[:10_000])

    def revived(self) -> Exception:
        """An error of the same class, if this process has it, and with the same text."""
        kind: Any = Exception
        with suppress(KitError):
            if issubclass(found := find_class(self.module, self.name), Exception):
                kind = found
        text = {"__str__": lambda _: self.message, "__module__": self.module}
        name = self.name.rpartition(".")[2]
        try:
            twin: Any = type(name, (kind,), text)
            error = twin.__new__(twin)
        except TypeError:  # A final class, or one that cannot be made without its arguments.
            error = type(name, (Exception,), text)()
        error.args = (self.message,)
        return error
