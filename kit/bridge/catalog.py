"""Telling which call site makes a call."""

import hashlib
import inspect
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kit.bridge.sites import CallSite, ObservedCall
from kit.errors import KitError

logger = logging.getLogger(__name__)


class ProgramMismatch(KitError):
    """The graph is not the one that the program was tuned for."""


class Catalog:
    """The call sites seen in this process, shared by every copy of a program. It goes on learning as rows run."""

    def __init__(
        self, functions: dict[str, Any], sites: Iterable[CallSite] = (), late: Iterable[CallSite] = ()
    ) -> None:
        self.functions = functions  # What runs in each node, by its path.
        self.sites = list(sites)
        self.late = list(late)
        self.escaped: set[str] = set()
        self.visited: set[str] = set()
        self.exploring = False  # While it is set, sites keep samples of their prompts.
        self._index = {(site.base, site.holder): site for site in (*self.sites, *self.late)}
        self._lock = threading.Lock()
        self._expecting = 0

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """A block in which a new call site is no surprise, because it will be taken on."""
        self._expecting += 1
        try:
            yield
        finally:
            self._expecting -= 1

    def match(self, call: ObservedCall) -> CallSite | None:
        key = (call.base, call.holder)
        with self._lock:
            if (site := self._index.get(key)) is None:
                site = call.new_site()
                tied = any(other.base == site.base for other in self._index.values())
                site.name = f"{site.base}@{site.holder}" if tied else site.base
                self._index[key] = site
                self.late.append(site)
                if self.sites and not self._expecting:
                    logger.warning("The call site %s appeared after discovery; it is not being tuned.", site.name)
            site.learn(call)
        return site

    def displaced_by(self, call: ObservedCall) -> list[CallSite]:
        """The sites whose place an unknown call may have taken."""
        return []

    def node_hashes(self) -> dict[str, str]:
        return {node: source_hash(self.functions[node]) for node in sorted(self.visited & self.functions.keys())}


class FrozenCatalog(Catalog):
    """The call sites of a finished program. It learns nothing."""

    def __init__(self, functions: dict[str, Any], sites: Iterable[CallSite], hashes: dict[str, str]) -> None:
        super().__init__(functions, sites)
        self._hashes = hashes
        self._edited: dict[str, bool] = {}
        self._by_base = defaultdict(list)
        for site in self.sites:
            self._by_base[site.base].append(site)

    def node_hashes(self) -> dict[str, str]:
        return self._hashes

    def match(self, call: ObservedCall) -> CallSite | None:
        candidates = self._by_base.get(call.base, [])
        if not call.node:  # A router that `update_state` runs belongs to no node.
            candidates = [site for site in self.sites if site.asks == call.asks]
        return candidates[0].choose(candidates, call, lambda: self._is_edited(call.node)) if candidates else None

    def displaced_by(self, call: ObservedCall) -> list[CallSite]:
        """None for a call on a branch that no row took, as against one that an edit brought."""
        neighbours = (site for site in self.sites if site.node == call.node and site.library == call.library)
        return [site for site in neighbours if self._is_edited(call.node) or _same_holder(site.holder, call.holder)]

    def _is_edited(self, node: str) -> bool:
        if node not in self._edited:
            self._edited[node] = node in self._hashes and self._hashes[node] != source_hash(self.functions.get(node))
        return self._edited[node]


def _same_holder(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def source_hash(function: Any) -> str:
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function))
    except OSError, TypeError:
        return ""
    return hashlib.sha256("".join(source.split()).encode()).hexdigest()[:16]
