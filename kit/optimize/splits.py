"""Keeping the rows that teach, select and judge apart."""

import json
import random
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import dspy

from kit.errors import KitError
from kit.evaluation.evaluate import checked_examples, typed_examples
from kit.optimize.labels import interleave, label_fields, tags_of
from kit.redaction import redact
from kit.values import digest, plain

MOST_HELD_OUT = 200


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
    program: dspy.Module | None = None,
) -> Splits:
    """Refuse splits that share a row. With `cut_val`, a missing val is taken out of train.

    The rows are first typed for `program`, since a conversation is told from another by what its user reads.
    """
    splits = Splits(
        checked_examples(train, "train"),
        [] if val is None else checked_examples(val, "val"),
        [] if test is None else checked_examples(test, "test"),
    )
    if program is not None:
        splits = Splits(*(typed_examples(program, rows, name) for name, rows in splits._asdict().items()))
    keyed = {name: {input_key(example): example for example in rows} for name, rows in splits._asdict().items()}
    for one, other in combinations(keyed, 2):
        if shared := [example for key, example in keyed[one].items() if key in keyed[other]]:
            such = redact(repr(dict(shared[0].inputs().items())))
            raise KitError(
                f"{one} and {other} share {len(shared)} of their inputs, such as {such:.200}. "
                "A score on rows that were tuned on means nothing: keep each row in one split."
            )
    if splits.val or not cut_val:
        return splits
    return Splits(*hold_out(splits.train, seed), splits.test)


def hold_out(rows: list[dspy.Example], seed: int) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Training and validation rows, with each label in its share. Rows with equal inputs stay together."""
    keyed = [(input_key(row), row) for row in {digest(row): row for row in rows}.values()]
    distinct = dict(keyed)
    if len(distinct) < 2:
        raise KitError("train needs at least two different rows, so that val can be cut from it. Add rows.")
    fields = label_fields([row.labels() for row in distinct.values()], [])
    shuffled = random.Random(seed).sample(list(distinct), len(distinct))
    ordered = interleave(shuffled, lambda key: tags_of(distinct[key], fields))
    held_out = set(ordered[-held_out_count(len(ordered)) :])
    return [row for key, row in keyed if key not in held_out], [row for key, row in keyed if key in held_out]


def held_out_count(rows: int) -> int:
    return min(rows // 2, MOST_HELD_OUT)


def input_key(example: dspy.Example) -> str:
    """The inputs, whatever their letter case and spacing."""
    text = json.dumps(plain(example.inputs()), sort_keys=True, ensure_ascii=False)
    return " ".join(text.casefold().split()).replace(' "', '"').replace('" ', '"')
