"""Redirecting a class of stores. A node may hold a store in a variable of its own, where LangGraph has no say."""

from collections.abc import Callable
from typing import Any

from langgraph.store.base import BaseStore

from kit.private.patching import patch

# A store that batches in the background would run these outside the caller's context.
_BATCHED = ("get", "search", "put", "delete", "list_namespaces")


def redirect_store(kind: type, instead: Callable[[BaseStore], BaseStore | None]) -> None:
    """Send the operations of each store of this class to `instead(store)`, where that is not None."""
    for name in ("batch", *_BATCHED):
        for method in vars(kind).keys() & {name, f"a{name}"}:

            @patch(kind, method)
            def redirected(original: Any, store: BaseStore, /, *args: Any, **kwargs: Any) -> Any:
                if (other := instead(store)) is None:
                    return original(store, *args, **kwargs)
                # A subclass's own `put` may do more than store; its operations still end in `batch`.
                if original.__name__ in ("batch", "abatch") or original.__module__.startswith("langgraph."):
                    return getattr(other, original.__name__)(*args, **kwargs)
                return original(store, *args, **kwargs)
