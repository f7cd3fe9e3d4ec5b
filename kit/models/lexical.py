"""An embedder that needs no model: the words of a text and their letter sequences, hashed into a vector."""

import functools
import re
import zlib
from collections.abc import Sequence

import numpy as np

DIMENSIONS = 1024
MOST_WORDS = 256
_LETTERS = (3, 4)
# Chinese, Japanese and Thai put no spaces between words, so pairs of characters stand for them.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def embed(texts: Sequence[str]) -> np.ndarray:
    vectors = np.zeros((len(texts), DIMENSIONS), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        words = re.findall(r"\w{1,40}", text[: 16 * MOST_WORDS].casefold())[:MOST_WORDS]
        hashes = np.array([*{each for word in words for each in _hashes(word)}], np.int64)
        np.add.at(vector, hashes % DIMENSIONS, 1 - 2 * (hashes >> 31))  # Signed, so that collisions cancel.
    return vectors


@functools.lru_cache(maxsize=2**15)
def _hashes(word: str) -> tuple[int, ...]:
    padded, sizes = f" {word} ", (1, 2) if _UNSPACED.search(word) else _LETTERS
    pieces = (padded[start : start + size] for size in sizes for start in range(len(padded) - size + 1))
    return tuple(zlib.crc32(piece.encode()) for piece in (padded, *pieces) if piece.strip())
