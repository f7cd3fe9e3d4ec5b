"""What a character has been told about where things are, on any LangGraph store.

Each scope and thing has a namespace. An item in it is a bundle of claims, or the ids of forgotten ones. Items are
added and deleted but never changed, so writers need no lock, and a reader takes a whole namespace in one search.
"""

import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from langgraph.store.base import BaseStore, PutOp

import kit
from programs.namespaces import Namespace, namespace_of

VERSION = 1
PUBLIC = "public"
_ALL = 2**31


@dataclass(frozen=True)
class Claim:
    thing: str
    place: str
    source: str
    event_day: int
    record_day: int
    scope: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Memory:
    """The memory as one player meets it: the public claims, and those that this player told in private."""

    def __init__(self, store: BaseStore, player: str) -> None:
        self.store, self.player, self.private = store, player, f"player:{player}"

    def remember(self, thing: str, place: str, event_day: int, record_day: int, *, private: bool = False) -> Claim:
        claim = Claim(thing, place, self.player, event_day, record_day, self.private if private else PUBLIC)
        self.store.batch([_new_item(namespace_of("claims", claim.scope, thing), claims=[asdict(claim)])])
        return claim

    def claims(self, thing: str) -> list[Claim]:
        found = [claim for namespace in self._visible(thing) for claim in _Shelf(self.store, namespace).claims]
        return sorted(found, key=lambda claim: (claim.event_day, claim.record_day, claim.place, claim.source))

    def where(self, thing: str, day: int) -> list[Claim]:
        """The claims about the latest day up to this one, whenever they came in. Several places are a conflict."""
        until = [claim for claim in self.claims(thing) if claim.event_day <= day]
        return [claim for claim in until if claim.event_day == until[-1].event_day]

    def forget(self, thing: str) -> None:
        """Erase what this player said about the thing. What others said is not theirs to take back."""
        for namespace in self._visible(thing):
            if own := [claim.id for claim in _Shelf(self.store, namespace).claims if claim.source == self.player]:
                self.store.batch([_new_item(namespace, forgotten=own)])
                _rebundle(self.store, namespace)

    def _visible(self, thing: str) -> list[Namespace]:
        return [namespace_of("claims", scope, thing) for scope in (PUBLIC, self.private)]


def consolidate(store: BaseStore) -> None:
    """Fold each thing's loose claims into one item. It may run in another thread or process, at any time."""
    for namespace in store.list_namespaces(prefix=("claims",), limit=_ALL):
        _rebundle(store, namespace)


def _rebundle(store: BaseStore, namespace: Namespace) -> None:
    shelf = _Shelf(store, namespace)
    due = len(shelf.bundles) > 1 or shelf.holds_forgotten
    while due:
        bundle = [_new_item(namespace, claims=list(map(asdict, shelf.claims)))] if shelf.claims else []
        store.batch([*bundle, *(PutOp(namespace, key, None) for key in shelf.bundles)])
        # A claim that was forgotten since the reading has just been written back. Readers skip it; now erase it.
        shelf = _Shelf(store, namespace)
        due = shelf.holds_forgotten


class _Shelf:
    """One reading of a namespace."""

    def __init__(self, store: BaseStore, namespace: Namespace) -> None:
        items = {item.key: _checked(item.value) for item in store.search(namespace, limit=_ALL)}
        forgotten = {claim_id for value in items.values() for claim_id in value["forgotten"]}
        stored = {claim["id"]: Claim(**claim) for value in items.values() for claim in value["claims"]}
        self.bundles = [key for key, value in items.items() if value["claims"]]
        self.claims = [claim for claim in stored.values() if claim.id not in forgotten]
        self.holds_forgotten = len(self.claims) < len(stored)


def _new_item(namespace: Namespace, claims: Iterable[Any] = (), forgotten: Iterable[str] = ()) -> PutOp:
    return PutOp(namespace, uuid.uuid4().hex, {"version": VERSION, "claims": [*claims], "forgotten": [*forgotten]})


def _checked(value: dict[str, Any]) -> dict[str, Any]:
    if value["version"] > VERSION:
        raise kit.KitError(f"A claim has format version {value['version']}, and this code reads {VERSION}. Update it.")
    return value
