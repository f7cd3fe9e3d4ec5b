"""A folder that an agent may search, read and propose edits to, and cannot leave."""

import ast
import difflib
import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

import kit
from kit.files import write_atomically
from programs.search import Search

MAX_FILES = 5_000
MAX_FILE_BYTES = 200_000


class Refused(Exception):
    """A path or an edit that the workspace does not accept. The text says why, in words for the model."""

    status: str | None = None  # Set where another proposal could not help.


class Stale(Refused):
    """The file is no longer the one that was read."""

    status = "file changed"


class File(NamedTuple):
    text: str
    sha256: str


class Edit(TypedDict):
    path: str
    sha256: str
    old: str
    new: str


class Workspace:
    """Only files that match an `allowed` pattern can be reached, and nothing whose name starts with a dot."""

    def __init__(self, root: str | Path, allowed: Sequence[str] = ("*.py",)) -> None:
        self.root, self.allowed = Path(root).expanduser().resolve(), allowed
        if not self.root.is_dir():
            raise kit.KitError(f"The workspace {root} is not a folder. Give the folder that holds the code.")

    def search(self, query: str, results: int = 3) -> dict[str, str]:
        """The lines that match best, as `path: line`, each with its path."""
        files = self.files().items()
        lines = {f"{path}: {line.strip()}": path for path, text in files for line in text.splitlines() if line.strip()}
        found = Search(lambda: {line: line for line in lines}, results)(query) if lines else []
        return {line: lines[line] for line in found}

    def files(self) -> dict[str, str]:
        """The text of every file that can be read."""
        texts = {}
        for path in self._paths():
            with suppress(Refused):
                texts[path] = self.read(path).text
        return texts

    def read(self, path: str) -> File:
        try:
            content = self._locate(path).read_bytes()
            return File(content.decode(), hashlib.sha256(content).hexdigest())
        except (OSError, ValueError, RuntimeError) as error:  # RuntimeError is a loop of links.
            raise Refused(f"{path!r} cannot be read as text.") from error

    def preview(self, edit: Edit) -> str:
        """The diff that the edit would make."""
        return _diff(edit["path"], *self._before_and_after(edit))

    def apply(self, edit: Edit) -> str:
        with self._locked():  # Of two edits to the same reading, the second must find the file changed.
            before, after = self._before_and_after(edit)
            target = self._locate(edit["path"])
            write_atomically(target, after)
        return _diff(edit["path"], before, after)

    def _before_and_after(self, edit: Edit) -> tuple[str, str]:
        file = self.read(edit["path"])
        if file.sha256 != edit["sha256"]:
            raise Stale(f"{edit['path']} has changed since it was read.")
        after = replace_once(file.text, edit["old"], edit["new"])
        if edit["path"].endswith(".py") and not _is_python(after) and _is_python(file.text):
            raise Refused("The result is not valid Python.")
        return file.text, after

    def _locate(self, path: str) -> Path:
        """Every rule is applied to where the path really leads, once `..` and links are followed."""
        target = (self.root / path).resolve(strict=True)
        if not target.is_relative_to(self.root):
            raise Refused(f"{path!r} is outside the workspace.")
        inside = target.relative_to(self.root)
        if any(part.startswith(".") for part in inside.parts) or not any(map(inside.match, self.allowed)):
            raise Refused(f"{path!r} is not among the allowed files.")
        if not target.is_file() or target.stat().st_size > MAX_FILE_BYTES:
            raise Refused(f"{path!r} is not a plain file of at most {MAX_FILE_BYTES:,} bytes.")
        return target

    def _paths(self) -> list[str]:
        paths: list[Path] = []
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            here = [Path(folder, name).relative_to(self.root) for name in names]
            paths += [path for path in here if any(map(path.match, self.allowed))]
            if len(paths) > MAX_FILES:
                raise kit.KitError(f"{self.root} has more than {MAX_FILES:,} allowed files. Give a smaller folder.")
        return sorted(map(str, paths))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)


def replace_once(text: str, old: str, new: str) -> str:
    if "\r\n" in text and "\r" not in old + new:
        old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
    if not old or old not in text:
        raise Refused("The old text is not in the file.")
    if text.find(old) != text.rfind(old):  # `count` would miss occurrences that overlap.
        raise Refused("The old text is in the file more than once.")
    if old == new:
        raise Refused("The new text is the same as the old.")
    return text.replace(old, new)


def _is_python(text: str) -> bool:
    try:
        ast.parse(text.encode())
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    return True


def _diff(path: str, before: str, after: str) -> str:
    return "\n".join(difflib.unified_diff(before.splitlines(), after.splitlines(), path, path, lineterm=""))
