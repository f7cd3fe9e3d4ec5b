"""Writing files so that a crash or a full disk leaves the old content in place."""

import os
import uuid
from pathlib import Path

from kit.errors import KitError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    target = Path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise KitError(f"Cannot write {target}: {error.strerror}. Choose a writable place with free space.") from error
