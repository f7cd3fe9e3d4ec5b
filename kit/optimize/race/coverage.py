"""Choosing demos without a model call: every label and branch first, then the words that the most rows use."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import dspy

from kit.optimize.labels import Tag, label_fields, tags_of
from kit.optimize.media import prompt_length, with_placeholders

Term = tuple[Tag, str]

WORDS_A_ROW = 64
FIELD_MARKUP = 30  # Characters that an adapter puts round a field.
WORTH_OF_A_REPEAT = 0.3


@dataclass(frozen=True, eq=False)
class Demo:
    """A training row or one step of a run on it, with what it would add to a prompt."""

    example: dspy.Example
    row: int
    tags: tuple[Tag, ...]  # Its labels and its branch.
    terms: tuple[Term, ...] = field(repr=False)
    worked: bool = False  # From a passing run, rather than from the labels.

    @cached_property
    def size(self) -> int:
        return size_of(self.example)


def size_of(fields: Any) -> int:
    """Characters in a prompt. Unlike reported tokens, they are known before a call and for every model."""
    return sum(FIELD_MARKUP + prompt_length(value) for name, value in fields.items() if name != "augmented")


class Coverage:
    """What the training rows are about, and which demos would stand for the most of them."""

    def __init__(
        self,
        train: Sequence[dspy.Example],
        signatures: Sequence[Any],
        more_tags: Callable[[dspy.Example], tuple[Tag, ...]] = lambda example: (),
    ) -> None:
        self._more_tags = more_tags
        self.fields = label_fields([example.labels() for example in train], signatures)
        self.rows = [self.describe(example, index) for index, example in enumerate(train)]
        self.labels = {tag for row in self.rows for tag in row.tags}
        rows_with = Counter(word for row in self.rows for word in {word for _, word in row.terms})
        uses = Counter(term for row in self.rows for term in row.terms)
        # A word that no other row uses with this label is worth nothing, which also keeps mislabelled rows out.
        self._worth = {term: (count - 1) * math.log(len(train) / rows_with[term[1]]) for term, count in uses.items()}

    def describe(self, example: dspy.Example, index: int = -1) -> Demo:
        tags = tags_of(example, self.fields) + self._more_tags(example)
        text = " ".join(with_placeholders(value, []) for value in example.inputs().values() if isinstance(value, str))
        words = list(islice(dict.fromkeys(re.findall(r"\w+", text.lower())), WORDS_A_ROW))
        return Demo(example, index, tags, tuple((tag, word) for tag in tags or [("", "")] for word in words))

    def choose(
        self,
        options: Iterable[Demo],
        count: int,
        *,
        given: Sequence[Demo] = (),
        weights: Mapping[Demo, float] | None = None,
        like: Sequence[Demo] = (),
        shares: Mapping[Tag, float] | None = None,
    ) -> list[Demo]:
        """Up to `count` demos that add the most to `given`, greedily.

        Every label comes once, and then evenly or in the proportion of `shares`. Within that, `weights` scale a demo's
        worth, and words that `like` uses count more.
        """
        taken = {demo.row for demo in given if not demo.worked}
        left = [demo for demo in options if demo not in given and demo.row not in taken]
        tags = Counter(tag for demo in given for tag in demo.tags)
        terms = Counter(term for demo in given for term in demo.terms)
        stress = Counter(term for demo in like for term in demo.terms)

        def novelty(demo: Demo) -> float:
            return sum(4.0 ** (-tags[tag] / (shares or {}).get(tag, 1)) for tag in demo.tags)

        def worth(demo: Demo) -> float:
            added = sum(
                self._worth[t] * (1 + stress.get(t, 0)) * WORTH_OF_A_REPEAT ** terms.get(t, 0) for t in demo.terms
            )
            return (1 + added) / math.sqrt(1 + len(demo.terms)) * (weights or {}).get(demo, 1.0)

        chosen: list[Demo] = []
        while left and len(chosen) < count:
            novelties = [novelty(demo) for demo in left]
            most = max(novelties)
            best = max((demo for demo, value in zip(left, novelties, strict=True) if value == most), key=worth)
            left.remove(best)
            chosen.append(best)
            tags.update(best.tags)
            terms.update(best.terms)
        return chosen


def shortlist(rows: Iterable[Demo], count: int) -> list[Demo]:
    """At most `count` rows, taken from each label in turn."""
    seen: Counter[Tag] = Counter()
    turns = {}
    for row in rows:
        turns[row] = min((seen[tag] for tag in row.tags), default=0)
        seen.update(row.tags)
    return sorted(turns, key=turns.__getitem__)[:count]
