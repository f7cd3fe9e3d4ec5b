"""Finding the public data sets, which are not part of this project, in the folder that KIT_DATA names."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dspy

import kit


def data_file(name: str) -> Path:
    folder = os.environ.get("KIT_DATA")
    if not folder:
        raise kit.KitError(
            f"Set KIT_DATA to the folder that holds {name}. The eval script says where the data is from."
        )
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise kit.KitError(f"There is no file {path}. Set KIT_DATA to the folder that holds {name}.")
    return path


def splits(read: Callable[[str], list[dspy.Example]]) -> dict[str, Any]:
    """The three splits for `kit.Task`, each read by `read(split)` when it is first needed."""
    return {split: partial(read, split) for split in ("train", "val", "test")}
