"""Keyword search over passages, ranked by BM25."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property

import bm25s


class Search:
    """`load` returns the passages by title, and is first called by the first search."""

    def __init__(self, load: Callable[[], Mapping[str, str]], results: int = 1) -> None:
        self.load = load
        self.results = results

    def __call__(self, query: str, skip: Collection[str] = ()) -> list[str]:
        """The best passages that share a word with the query, other than those in `skip`."""
        passages, index = self._indexed
        words = _words([query])[0]
        if not words:
            return []
        scores = index.get_scores(words)
        best = (-scores).argsort(kind="stable")[: self.results + len(skip)]
        return [passages[i] for i in best if scores[i] > 0 and passages[i] not in skip][: self.results]

    @cached_property
    def _indexed(self) -> tuple[list[str], bm25s.BM25]:
        passages = self.load()
        index = bm25s.BM25()
        # With its title added, the passage about a name outranks those that only mention it.
        index.index(_words([f"{title} {text}" for title, text in passages.items()]), show_progress=False)
        return list(passages.values()), index


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)
