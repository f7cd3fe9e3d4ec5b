"""What a pool does for one call: a shortcut's answer, or else the nearest demos."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kit import context
from kit.bridge.binding import Binding
from kit.bridge.nearest.index import Index, nearest_of_each, unit
from kit.bridge.nearest.texts import Query, text_of
from kit.bridge.sites import CallSite
from kit.bridge.tuning import Demo, Shortcut, Tuning, without_personal_data


class Found(NamedTuple):
    demos: list[Demo]
    answer: Any = None


def look_up(binding: Binding, site: CallSite, tuning: Tuning, query: Query, as_answer: Callable[[Demo], Any]) -> Found:
    """`as_answer` makes a reply of a shortcut's label, or returns None if the call could not take that one."""
    index = binding.indexes[site.name]
    try:
        similarities = index.similarities(query.text)
    except Exception as error:
        if context.current().row:  # A score must be that of the whole tuning.
            raise
        message = f"The embedder failed with {type(error).__name__}, so {site.name} was called without its pool."
        binding.fell_back("kit.without_pool", message)
        return Found([])
    if tuning.shortcut and query.edited:
        message = (
            f"The prompt of {site.name} has been edited, so its shortcut answers nothing. Compile the graph again."
        )
        binding.fell_back("kit.without_shortcut", message)
    elif (
        tuning.shortcut and not query.partial and (sure := sure_label(tuning.shortcut, index, query.text, similarities))
    ):
        label, confidence = sure
        if (answer := as_answer(label)) is not None:
            tags = {"kit.shortcut": "true", f"kit.shortcut.{re.sub(r'\W+', '_', site.name):.200}": f"{confidence:.2f}"}
            for mark in context.trace_markers:
                mark(tags)
            return Found([], answer)
    if not tuning.nearest:
        return Found([])
    shown = [query.text, *(text_of(demo, index.pool.fields) for demo in tuning.demos or ())]
    if context.current().row:  # A training row is in the pool with made-up personal data.
        shown.append(without_personal_data(query.text, ""))
    return Found(index.nearest(similarities, tuning.nearest, apart_from=shown))


def sure_label(shortcut: Shortcut, index: Index, text: str, similarities: np.ndarray) -> tuple[Demo, float] | None:
    """The likeliest label and its probability. None if the shortcut is unsure, or has seen nothing like the text."""
    if similarities.max() < shortcut.least_similarity:
        return None
    scores = shortcut.matrix[:, :-1] @ unit(index.embedder.vector(text)) + shortcut.matrix[:, -1]
    scores += shortcut.closeness * nearest_of_each(similarities, index.classes(shortcut), len(scores))
    confidence = float(1 / np.exp(scores - scores.max()).sum())
    return (shortcut.labels[scores.argmax()], confidence) if confidence >= shortcut.least_confidence else None
