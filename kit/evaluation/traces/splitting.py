"""`kit.split_examples`: train, val and test from one list of rows."""

from collections.abc import Iterable, Mapping

import dspy

from kit.errors import KitError
from kit.evaluation.rows import input_key
from kit.evaluation.traces.columns import thread_of
from kit.values import digest

_QUARTERS = ("train", "train", "val", "test")
_SPLITS = _QUARTERS[1:]


def split_examples(examples: Iterable[dspy.Example]) -> dict[str, list[dspy.Example]]:
    """About half for `train`, and a quarter each for `val` and `test`. A thread's rows stay together.

    The split follows from a hash of the thread, or of the inputs, so a row that was trained on does not become a test
    row when more traces arrive.
    """
    rows = list(examples)
    units = [int(digest(unit), 16) for unit in units_of(rows)]
    if len(distinct := sorted(set(units))) < len(_SPLITS):
        raise KitError(f"Three splits need three threads or distinct rows, and there are {len(distinct)}. Add more.")
    place = {unit: _QUARTERS[unit % len(_QUARTERS)] for unit in distinct}
    if len(set(place.values())) < len(_SPLITS):  # There are too few to leave it to chance.
        place = {unit: _QUARTERS[::-1][index % len(_QUARTERS)] for index, unit in enumerate(distinct)}
    return {name: [row for row, unit in zip(rows, units, strict=True) if place[unit] == name] for name in _SPLITS}


def fill_splits(
    examples: Iterable[dspy.Example], given: Mapping[str, list[dspy.Example]]
) -> dict[str, list[dspy.Example]]:
    """The splits that are not `given`, from the examples that share no input or thread with those that are."""
    rows, others = list(examples), [row for split in given.values() for row in split]
    units = units_of([*rows, *others])
    taken = set(units[len(rows) :])
    cut = split_examples(row for row, unit in zip(rows, units, strict=False) if unit not in taken)
    cut["train"] += [row for name in given if name != "train" for row in cut[name]]
    return {name: split for name, split in cut.items() if name not in given}


def units_of(rows: list[dspy.Example]) -> list[str]:
    """For each row, a name that it shares with all that must be in its split: those of its thread or its inputs."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name] = name = parents.get(parent, parent)
        return name

    keys = [input_key(row) for row in rows]
    for key, thread in zip(keys, map(thread_of, rows), strict=True):
        if thread is not None:
            ours, theirs = root(key), root(f"thread {thread}")
            parents[ours] = theirs
    return [root(key) for key in keys]
