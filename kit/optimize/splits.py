"""Keeping the rows that teach, select and judge apart."""

import json
import random
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import dspy

from kit.errors import KitError
from kit.evaluation.evaluate import checked_examples
from kit.redaction import redact
from kit.values import plain


class Splits(NamedTuple):
    train: list[dspy.Example]
    val: list[dspy.Example]
    test: list[dspy.Example]


def separate(
    train: Iterable[dspy.Example],
    val: Iterable[dspy.Example] | None,
    test: Iterable[dspy.Example] | None,
    *,
    cut_val: bool,
    seed: int = 0,
) -> Splits:
    """Refuse splits that share a row. With `cut_val`, a missing val is taken out of train."""
    splits = Splits(
        checked_examples(train, "train"),
        [] if val is None else checked_examples(val, "val"),
        [] if test is None else checked_examples(test, "test"),
    )
    keyed = {name: {_key(example): example for example in rows} for name, rows in splits._asdict().items()}
    for one, other in combinations(keyed, 2):
        if shared := [example for key, example in keyed[one].items() if key in keyed[other]]:
            such = redact(repr(dict(shared[0].inputs().items())))
            raise KitError(
                f"{one} and {other} share {len(shared)} of their inputs, such as {such:.200}. "
                "A score on rows that were tuned on means nothing: keep each row in one split."
            )
    if splits.val or not cut_val:
        return splits
    keys = list(keyed["train"])
    if len(keys) < 2:
        raise KitError("train needs at least two different rows, so that val can be cut from it. Add rows.")
    held_out = set(random.Random(seed).sample(keys, len(keys) // 2))
    return splits._replace(
        train=[example for example in splits.train if _key(example) not in held_out],
        val=[example for example in splits.train if _key(example) in held_out],
    )


def _key(example: dspy.Example) -> str:
    """The inputs, whatever their letter case and spacing."""
    text = json.dumps(plain(example.inputs()), sort_keys=True, ensure_ascii=False)
    return " ".join(text.casefold().split()).replace(' "', '"').replace('" ', '"')
