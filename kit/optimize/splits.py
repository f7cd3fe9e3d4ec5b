"""Keeping the rows that teach, select and judge apart."""

import random
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import dspy

from kit.errors import KitError
from kit.evaluation.evaluate import checked_examples, typed_examples
from kit.evaluation.graders.unlabelled import gradable
from kit.evaluation.metric import Metric
from kit.evaluation.rows import input_key as input_key
from kit.evaluation.traces.columns import thread_of
from kit.evaluation.traces.splitting import units_of
from kit.optimize.labels import interleave, label_fields, tags_of
from kit.redaction import redact
from kit.values import digest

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
        if threads := ({*map(thread_of, getattr(splits, one))} & {*map(thread_of, getattr(splits, other))}) - {None}:
            raise KitError(
                f"{one} and {other} share the thread {min(map(str, threads))!r}, whose later turns hold its earlier "
                "answers. Cut the rows with `kit.split_examples(rows)`, or --data."
            )
    if splits.val or not cut_val:
        return splits
    return Splits(*hold_out(splits.train, seed), splits.test)


def with_labels(splits: Splits, metric: Metric, notes: list[str]) -> Splits:
    """Without the rows from traces that this metric cannot grade, of which `notes` is told."""
    kept = [gradable(metric, rows, name) for name, rows in splits._asdict().items()]
    notes += [note for _, left_out in kept for note in left_out]
    return Splits(*(rows for rows, _ in kept))


def hold_out(rows: list[dspy.Example], seed: int) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Training and validation rows, with each label in its share. Rows of one input or thread stay together."""
    rows = list({digest(row): row for row in rows}.values())
    keyed = list(zip(units_of(rows), rows, strict=True))
    distinct = dict(keyed)
    if len(distinct) < 2:
        raise KitError("train needs at least two different rows or threads, so that val can be cut from it. Add rows.")
    fields = label_fields([row.labels() for row in distinct.values()], [])
    shuffled = random.Random(seed).sample(list(distinct), len(distinct))
    ordered = interleave(shuffled, lambda key: tags_of(distinct[key], fields))
    held_out = set(ordered[-held_out_count(len(ordered)) :])
    return [row for key, row in keyed if key not in held_out], [row for key, row in keyed if key in held_out]


def held_out_count(rows: int) -> int:
    return min(rows // 2, MOST_HELD_OUT)
