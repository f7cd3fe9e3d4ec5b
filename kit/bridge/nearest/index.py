"""Finding the demos of a pool that are nearest to a text.

Vectors are rounded to whole numbers from -127 to 127. That keeps a saved pool small, and its dot products exact.
"""

import base64
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kit.bridge.nearest.texts import normalized, text_of
from kit.bridge.tuning import Demo, Pool, Shortcut
from kit.errors import KitError
from kit.values import digest

logger = logging.getLogger(__name__)

MOST_CHARACTERS = 4000  # Within what hosted embedders take.
SAME_EMBEDDER = 0.95


class Embedder:
    """One that `is_free` is so quick that its vectors need not be saved."""

    def __init__(self, name: str, embed: Callable[[list[str]], Any], is_free: bool = False) -> None:
        self.name, self._embed, self.is_free = name, embed, is_free
        self.vector = functools.lru_cache(maxsize=2048)(lambda text: self.vectors([text])[0])

    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        given = self._embed([text[:MOST_CHARACTERS].encode(errors="replace").decode() or "." for text in texts])
        try:
            found = np.array(given, np.float32)
        except TypeError, ValueError:
            found = np.zeros(0)
        if found.ndim != 2 or len(found) != len(texts) or not found.size or not np.isfinite(found).all():
            raise KitError(f"The embedder {self.name} must return one list of numbers for each text, all equally long.")
        return np.rint(found * (127 / np.abs(found).max(axis=1, keepdims=True).clip(min=1e-12))).astype(np.int8)

    def __deepcopy__(self, memo: Any) -> Embedder:
        return self


def packed(vectors: np.ndarray) -> list[str]:
    return [base64.b64encode(vector.tobytes()).decode() for vector in vectors]


def unit(vectors: np.ndarray) -> np.ndarray:
    floats = vectors.astype(np.float32)
    return floats / _lengths(floats)[..., None]


def nearest_of_each(similarities: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """For each class, the highest similarity of its demos, and at least 0. A demo of class `count` has none."""
    highest = np.zeros(count + 1, similarities.dtype)
    np.maximum.at(highest, classes, similarities)
    return highest[:count]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors)).clip(min=1)


class Index:
    """A pool, ready to search."""

    def __init__(self, pool: Pool, embedder: Embedder) -> None:
        self.pool, self.embedder = pool, embedder
        self.texts = [text_of(demo, pool.fields) for demo in pool.demos]
        self._copies: dict[str, list[int]] = defaultdict(list)
        for position, text in enumerate(self.texts):
            self._copies[normalized(text)].append(position)
        saved = [np.frombuffer(base64.b64decode(vector), np.int8) for vector in pool.vectors]
        self.vectors = np.array(saved or embedder.vectors(self.texts), np.float32)
        self._classes: dict[str, np.ndarray] = {}
        self._lengths = _lengths(self.vectors)

    def similarities(self, text: str) -> np.ndarray:
        """The cosine of the text with each demo."""
        vector = self.embedder.vector(text).astype(np.float32)
        return self.vectors @ vector / (self._lengths * _lengths(vector))

    def classes(self, shortcut: Shortcut) -> np.ndarray:
        """The position of each demo's output among the shortcut's labels."""
        if shortcut.key not in self._classes:
            positions = {digest(label): at for at, label in enumerate(shortcut.labels)}
            outputs = ({name: demo.get(name) for name in shortcut.labels[0]} for demo in self.pool.demos)
            self._classes[shortcut.key] = np.array([positions.get(digest(each), len(positions)) for each in outputs])
        return self._classes[shortcut.key]

    def nearest(self, similarities: np.ndarray, count: int, apart_from: Iterable[str] = ()) -> list[Demo]:
        """Without the demos of the texts `apart_from`. The nearest is last, where a model heeds it most."""
        similarities = similarities.copy()
        similarities[[at for text in apart_from for at in self._copies.get(normalized(text), ())]] = -np.inf
        place = max(len(similarities) - count, 0)
        best = np.flatnonzero((similarities >= np.partition(similarities, place)[place]) & (similarities > -np.inf))
        return [self.pool.demos[at] for at in best[np.argsort(similarities[best], kind="stable")][-count:]]

    def __deepcopy__(self, memo: Any) -> Index:
        return self


def opened(pool: Pool, shortcut: Shortcut | None, embedder: Embedder) -> Index:
    """The index of a saved pool. Another embedder than its own is refused, since every neighbour would be wrong."""
    index = Index(pool, embedder)
    saved = unit(index.vectors[0])
    if shortcut and list(map(len, shortcut.weights)) != [len(saved) + 1] * len(shortcut.labels):
        raise KitError("The weights of the program's shortcut do not fit its pool. Restore the file, or compile again.")
    if shortcut:
        index.classes(shortcut)  # Now, rather than in the first call.
    try:
        now = unit(embedder.vector(index.texts[0]))
    except KitError:
        raise
    except Exception as error:  # A provider's outage must not keep a server from starting.
        logger.warning("The embedder %s could not be checked (%s).", embedder.name, type(error).__name__)
        return index
    if now.shape != saved.shape or (saved.any() and now @ saved < SAME_EMBEDDER):
        raise KitError(
            f"The program's pool was made with the embedder {pool.embedder}, and {embedder.name} now gives other "
            "vectors. Give the embedder that it was compiled with, or compile again."
        )
    return index
