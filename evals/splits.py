"""Dividing generated rows into the three splits of a `kit.Task`."""

from typing import Any

import dspy


def cut(rows: list[dspy.Example], train: int, val: int) -> dict[str, Any]:
    """The first `train` rows, the next `val`, and the rest to test on."""
    return {"train": rows[:train], "val": rows[train : train + val], "test": rows[train + val :]}
