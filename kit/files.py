"""Writing files whole or not at all, and reading text and the kit's own formats."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from kit.errors import KitError

if TYPE_CHECKING:
    from pydantic import BaseModel


MAX_STORED_BYTES = 256 * 2**20


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace the content only: a link still points to the file, and the file keeps its permissions."""
    target = Path(os.path.realpath(path))
    with replacing(target, shown=path) as file:
        if target.exists():
            shutil.copymode(target, file.name)
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(target: Path, shown: object = None) -> Iterator[BinaryIO]:
    """An open draft of the file. An error names the file as `shown`."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafting(target, draft), draft.open("wb") as file:
            yield file
    except OSError as error:
        mend = "Choose a writable place with free space."
        raise KitError(f"Cannot write {shown or target}: {error.strerror}. {mend}") from error


@contextmanager
def drafting(target: Path, draft: Path) -> Iterator[Path]:
    """The draft takes the file's place once it is whole and on disk."""
    try:
        yield draft
        with draft.open("rb" if os.name == "posix" else "r+b") as file:  # It may have a read-only file's mode.
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail now if the file could not be written later, before any work is paid for."""
    target = Path(path).absolute()
    if target.is_dir():
        raise KitError(f"{path} is a folder. Give a file's name.")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()
    except OSError as error:
        raise KitError(f"Cannot write {path}: {error.strerror}. Choose a writable place.") from error


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The text of a file that a person saved, and its encoding."""
    import chardet

    raw = path.read_bytes()
    encoding = encoding or chardet.detect(raw, max_bytes=len(raw) + 1, prefer_superset=True)["encoding"] or "utf-8"
    try:
        return raw.decode(encoding), encoding
    except (UnicodeError, LookupError) as error:
        raise KitError(f"Cannot read {path} as {encoding} text: {error}. Save it as UTF-8.") from error


def read_versioned[Model: BaseModel](
    path: str | os.PathLike[str], model: type[Model], kind: str, version: int
) -> Model:
    try:
        if Path(path).stat().st_size > MAX_STORED_BYTES:
            raise KitError(f"{path} is larger than the limit of {MAX_STORED_BYTES >> 20} MB for a {kind} file.")
        return parse_versioned(Path(path).read_bytes(), str(path), model, kind, version)
    except OSError as error:
        raise KitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def parse_versioned[Model: BaseModel](
    content: bytes, origin: str, model: type[Model], kind: str, version: int
) -> Model:
    from pydantic import ValidationError
    from pydantic_core import from_json

    mend = "Restore it from a copy, or make it again."
    try:
        data = from_json(content.decode("utf-8-sig"))
    except ValueError as error:
        raise KitError(f"{origin} is cut off or is not JSON ({error}). {mend}") from error
    if not isinstance(data, dict) or data.get("format") != kind:
        raise KitError(f"{origin} is not a {kind} file. Give a file that the kit saved.")
    if isinstance(found := data.get("version"), int) and found > version:
        raise KitError(f"{origin} has format version {found}, and this release reads up to {version}. Upgrade the kit.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise KitError(
            f"{origin} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}. {mend}"
        ) from None
