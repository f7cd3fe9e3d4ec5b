"""What crosses between processes: the checkpointer's encoding, compressed. Nothing is pickled."""

import json
import lzma
from contextlib import suppress
from typing import Any, NamedTuple

import dspy
from dspy.adapters.utils import serialize_for_json

from kit.errors import KitError
from kit.evaluation.rows import plain
from kit.redaction import Redactor, redact
from kit.runtime.checkpoints.classes import find_class
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.runtime.checkpoints.errors import Unstorable

VERSION = 1
LARGEST = 1_400_000  # Temporal refuses a payload of 2 MiB, and base64 adds a third.


def pack(value: Any) -> bytes:
    return bytes([VERSION]) + lzma.compress(encode(value), preset=1)


def unpack(data: bytes) -> Any:
    if data[0] > VERSION:
        raise KitError(f"A payload has format {data[0]}, and this kit reads {VERSION}. Upgrade the kit here.")
    return decode(lzma.decompress(data[1:]))


def holds_credential(value: Any) -> bool:
    """Whether a trace would mask any of it. Only its JSON shows a field's name, and only its bytes a `SecretStr`."""
    redactor, stored = Redactor(), encode(value).decode(errors="replace")
    if "SecretStr" in stored or "SecretBytes" in stored or redactor.text(stored) != stored:
        return True
    document = json.dumps(plain(value), ensure_ascii=False)
    return redactor.json(document) != document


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
    def of(cls, error: BaseException) -> "Raised":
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
