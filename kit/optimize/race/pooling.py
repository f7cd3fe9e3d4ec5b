"""Which call sites get a pool to take the nearest demos from. The training rows decide that, with no model call."""

import functools
import json
import os
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Any

import dspy
import numpy as np

from kit import progress
from kit.bridge.chat_site import ChatSite
from kit.bridge.nearest import texts
from kit.bridge.nearest.index import Embedder, Index, packed, unit
from kit.bridge.program import Program, source_text
from kit.bridge.tuning import MOST_POOLED, Demo, Pool, without_personal_data
from kit.errors import KitError
from kit.files import MAX_STORED_BYTES
from kit.models import embedders
from kit.optimize.media import media_in
from kit.optimize.race.coverage import size_of
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.race.shortcuts import Trained, train_shortcuts

FEWEST_DEMOS = 40  # Fewer nearly fit in one prompt.
FEWEST_FOR_A_DOWNLOAD = 100
SAMPLE = 1000  # Demos that are embedded to see whether a pool would help.
BATCH = 100
NEAREST = 8
LONGEST_DEMOS = 8000  # Characters.
LEAST_AGREEMENT = 0.1
LEAST_CERTAINTY = 4.0  # In standard errors.
LEXICAL_MARGIN = 0.05  # Meaning carries over to new wording better than shared words do.


@dataclass(eq=False)
class Pooled:
    pool: Pool
    agreement: float  # 0 if the nearest demo's output is no more alike than a random one's, and 1 if it is the same.
    demo_size: float
    shortcuts: list[Trained]  # The one that answers the most calls is first.

    @property
    def count(self) -> int:
        return int(min(NEAREST, max(2, LONGEST_DEMOS // self.demo_size)))


def pool_sites(student: dspy.Module, demo_pool: DemoPool, notes: list[str]) -> dict[str, Pooled]:
    """By call site, where rows that read alike have like outputs. Only a graph's program can hold a pool."""
    if not isinstance(student, Program):
        return {}
    found: dict[str, Pooled] = {}
    room = 0.8 * MAX_STORED_BYTES / len(student.sites)
    for site in student.sites:
        if pooled := _Site(student, site, demo_pool, notes).pooled(room):
            found[site.name] = pooled
    return found


class _Site:
    def __init__(self, program: Program, site: Any, demo_pool: DemoPool, notes: list[str]) -> None:
        self._program, self._site, self._notes = program, site, notes
        self._is_chat = isinstance(site, ChatSite)
        self._outputs = ["reply"] if self._is_chat else [n for n in site.outputs if n != "reasoning"] or site.outputs
        usable = [*demo_pool.all_labelled(site.name), *demo_pool.worked[site.name]]
        if len(usable) < FEWEST_DEMOS or any(media_in(dict(demo.example.items())) for demo in usable[:SAMPLE]):
            usable = []
        given = [(plain, demo.row) for demo in usable if (plain := site.demo(demo.example))]
        self._fields, self._constant = self._parts_of_calls([demo for demo, _ in given], demo_pool)
        distinct: dict[str, tuple[Demo, int]] = {}
        for demo, row in given:
            key = texts.normalized(texts.text_of(demo, self._fields))
            # A run's step replaces the row's label where it shows more, such as reasoning.
            if key and demo.keys() >= set(self._fields) and len(demo) > len(distinct.get(key, [()])[0]):
                distinct[key] = demo, row
        self._demos = random.Random(0).sample(list(distinct.values()), min(len(distinct), MOST_POOLED))
        if len(distinct) > MOST_POOLED:
            notes.append(
                f"The pool of {site.name} holds {MOST_POOLED:,} of its {len(distinct):,} demos, the most it can."
            )

    def pooled(self, room: float) -> Pooled | None:
        if len(self._demos) < FEWEST_DEMOS or not (self._is_chat or self._fields):
            return None
        sample = [self._masked(demo) for demo, _ in self._demos[:SAMPLE]]
        agreement, embedder, vectors = self._best_embedder(sample)
        if agreement < LEAST_AGREEMENT:
            return None
        fitting = int(
            room / (len(json.dumps(sample)) / len(sample) + 1.4 * vectors.shape[1] * (not embedder.is_free) + 40)
        )
        if fitting < len(self._demos):
            self._notes.append(
                f"The pool of {self._site.name} holds {fitting:,} demos, since no more fit in a saved file."
            )
        rest = [self._masked(demo) for demo, _ in self._demos[SAMPLE:fitting]]
        demos, vectors = [*sample, *rest][:fitting], np.concatenate([vectors, *self._batches(embedder, rest)])[:fitting]
        order = sorted(range(len(demos)), key=lambda at: self._demos[at][1])  # That of the rows, for the sake of diffs.
        demos, vectors = [demos[at] for at in order], vectors[order]
        saved = [] if embedder.is_free else packed(vectors)
        about = {"embedder": embedder.name, "fields": self._fields, "constant": self._constant}
        is_masked = any(demo != self._demos[at][0] for demo, at in zip(demos, order, strict=True))
        pool = Pool.model_validate(about | {"is_masked": is_masked, "demos": demos, "vectors": saved})
        self._program.indexes[id(pool)] = Index(pool, embedder)
        labels = [{name: demo.get(name) for name in self._outputs} for demo in demos]
        shortcuts = train_shortcuts(unit(vectors), labels) if self._could_be_answered(demos) else []
        return Pooled(pool, agreement, fmean(map(size_of, sample)), shortcuts)

    def _parts_of_calls(self, demos: Sequence[Demo], demo_pool: DemoPool) -> tuple[list[str], list[str]]:
        """The inputs that vary, shortest first since an embedder reads only so far, and digests of what does not."""
        if self._is_chat:
            lines = self._site.template.constant_lines if self._site.template else ()
            return [], sorted(set(map(texts.line_key, lines)))
        calls = [given for _, run in demo_pool.runs for name, given, _ in run.trace if name == self._site.name]
        seen = [*demos[:SAMPLE], *calls]
        values = {n: {texts.text_of(each, [n]) for each in seen if each.get(n) is not None} for n in self._site.inputs}
        fields = sorted((n for n in values if len(values[n]) > 1), key=lambda n: fmean(map(len, values[n])))
        return fields, [texts.field_key({name: min(each)}, name) for name, each in values.items() if len(each) == 1]

    def _could_be_answered(self, demos: Sequence[Demo]) -> bool:
        """Not where the answer hangs on more than the compared text."""
        if self._is_chat:
            return not any(demo.get("steps") or texts.is_dialogue(demo) for demo in demos)
        is_steady = self._site.instructions is not None and self._site.types is not None
        return is_steady and all(demo.keys() >= set(self._outputs) for demo in demos)

    def _masked(self, demo: Demo) -> Demo:
        return demo if self._program.options.keep_personal_data else without_personal_data(demo, self._keep)

    @functools.cached_property
    def _keep(self) -> str:
        return source_text(self._site)

    def _best_embedder(self, sample: Sequence[Demo]) -> tuple[float, Embedder, np.ndarray]:
        def tried(given: Any) -> tuple[float, Embedder, np.ndarray]:
            vectors = np.concatenate(self._batches(embedder := embedders.embedder(given), sample))
            return self._agreement(sample, unit(vectors)), embedder, vectors

        if (given := self._program.options.embedder) is not None or (given := os.environ.get("KIT_EMBEDDER") or None):
            return tried(given)
        by_words = tried(embedders.LEXICAL)
        if len(self._demos) < FEWEST_FOR_A_DOWNLOAD:
            return by_words
        try:
            by_meaning = tried(embedders.DEFAULT)
        except KitError as error:
            self._note(f"Rows were compared by their words alone, since the embedder is not at hand. {error}")
            return by_words
        letters = re.findall(r"[^\W\d_]", "".join(texts.text_of(demo, self._fields)[:200] for demo in sample))
        if sum(not letter.isascii() for letter in letters) > 0.01 * len(letters):
            self._note('The default embedder knows only English. For other languages, set embedder="multilingual".')
        return by_words if by_words[0] > by_meaning[0] + LEXICAL_MARGIN else by_meaning

    def _note(self, note: str) -> None:
        self._notes += [note] * (note not in self._notes)

    def _batches(self, embedder: Embedder, demos: Sequence[Demo]) -> list[np.ndarray]:
        found = []
        with progress.bar("embedding", len(demos)) as bar:
            for batch in batched((texts.text_of(demo, self._fields) for demo in demos), BATCH, strict=False):
                found.append(embedder.vectors(batch))
                for _ in batch:
                    bar.update()
        return found

    def _agreement(self, sample: Sequence[Demo], vectors: np.ndarray) -> float:
        """How much of the way from a random demo's output to a row's own is covered by its nearest neighbour's."""
        outputs = (json.dumps([demo.get(name) for name in self._outputs], ensure_ascii=False) for demo in sample)
        words = [set(re.findall(r"\w+", text.casefold())) for text in outputs]
        rows = np.array([row for _, row in self._demos[: len(sample)]])
        neighbours = np.where(rows[:, None] == rows, -np.inf, vectors @ vectors.T).argmax(axis=1)

        def likeness(others: Any) -> np.ndarray:
            pairs = zip(words, (words[at] for at in others), strict=True)
            return np.array([len(one & other) / max(len(one | other), 1) for one, other in pairs])

        # The sample is shuffled, so the next few demos are random ones.
        chance = np.mean([likeness(np.roll(range(len(words)), step)) for step in range(1, 9)], axis=0)
        gains = likeness(neighbours) - chance
        is_certain = gains.mean() > LEAST_CERTAINTY * gains.std() / len(gains) ** 0.5
        return round(float(gains.mean() / (1 - chance.mean())), 6) if is_certain else 0.0
