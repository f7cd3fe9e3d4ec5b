"""A draft: a copy of a workspace that an agent may change freely, and that can be put back as it was at any step."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from programs.workspace import Workspace

Changes = dict[str, str | None]  # The files that differ from the workspace's. None is a deleted one.


@contextmanager
def checked_out(workspace: str, draft: str, changes: Changes) -> Iterator[Changes]:
    """Fill the folder `draft` with the workspace and these changes, for the length of the block.

    Once the block has ended, the dict that it yields holds the changes as they then stood. They are small enough to
    keep with every checkpoint, so going back to one is just another checkout.
    """
    original, folder = Workspace(workspace).files(), Path(draft)
    shutil.rmtree(folder, ignore_errors=True)  # A killed process may have left it half changed.
    folder.mkdir(parents=True)
    try:
        for path, text in (original | changes).items():
            if text is not None:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(text.encode())
        after: Changes = {}
        yield after
        files = Workspace(folder).files()
        after |= {path: files.get(path) for path in original | files if files.get(path) != original.get(path)}
    finally:
        shutil.rmtree(folder)
