"""A trained model's GGUF file: what it says of its training, and its place beside a saved program."""

import hashlib
import shutil
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from kit.errors import KitError
from kit.files import parse_versioned, replacing
from kit.models.local import weights
from kit.models.local.shortening import KnownPrompt

KEY = "kit.training"
VERSION = 1

_HEADER_BYTES = 24
_STRING = struct.pack("<I", 8)
_MOST_BYTES = 2**24


class Training(BaseModel):
    format: str = KEY
    version: int = VERSION
    base: str  # A hub id, or the checkpoint's folder.
    context: int
    prompts: list[KnownPrompt]
    dspy_format: bool  # Trained on prompts of DSPy's own adapter, not on the short format.
    follows_tools: bool  # Some of its replies came after a tool's result.
    chats: int
    settings: dict[str, float]
    losses: list[float] = []

    @property
    def base_name(self) -> str:
        return f"local/{Path(self.base).name}"

    @classmethod
    def of(cls, file: Path) -> Training | None:
        """It is the second entry. `gguf.GGUFReader` would take seconds, as it reads the vocabulary too."""
        if not (file.is_absolute() and file.is_file()):
            return None
        with file.open("rb") as content:
            content.seek(_HEADER_BYTES)
            _, (key, text) = _entry(content), _entry(content)
        return parse_versioned(text, str(file), cls, KEY, VERSION) if key == KEY.encode() else None


def _entry(content: BinaryIO) -> tuple[bytes, bytes]:
    def string() -> bytes:
        return content.read(min(int.from_bytes(content.read(8), "little"), _MOST_BYTES))

    key = string()
    return key, string() if content.read(4) == _STRING else b""


def trained_folder() -> Path:
    return weights.cache_folder() / "trained"


def copy_into(folder: Path, file: Path) -> None:
    """Its name has its digest, so no other program's weights are overwritten."""
    target = folder / file.name
    with suppress(OSError):  # An unreadable copy is replaced, and an unreadable source reported below.
        if target.is_file() and sha256_of(target) == sha256_of(file):
            return
    with replacing(target) as copy, file.open("rb") as weights:
        shutil.copyfileobj(weights, copy)


def file_name(model: str) -> str:
    return f"{Path(model).name}.gguf"


def find(model: str, sha256: str, folders: Iterable[Path]) -> Path:
    """The very weights that a program was tested with."""
    files = [folder / file_name(model) for folder in folders]
    present = [file for file in files if file.is_file()]
    if intact := next((file for file in present if sha256_of(file) == sha256), None):
        return intact.resolve()
    if not present:
        mend = "Copy that file there from where the program was saved, or compile again."
        raise KitError(f"The program's trained weights are missing: there is no {files[0]}. {mend}")
    if present[0].stat().st_size < 1024 and b"git-lfs" in present[0].read_bytes():
        raise KitError(f"{present[0]} is a Git LFS pointer, not the trained weights. Run: git lfs pull")
    raise KitError(f"{present[0]} has changed since the program was tested. Restore it from a copy, or compile again.")


def sha256_of(file: Path) -> str:
    status = file.stat()
    return _sha256_of(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _sha256_of(file: Path, *version: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
