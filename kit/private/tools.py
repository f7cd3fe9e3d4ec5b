"""What the patches of LangChain's and DSPy's tools share.

Either library's callbacks could stop a tool, but none can answer in its place, and a subclass may skip them.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from kit.private.patching import patch


class StandIn(Protocol):
    def run(self, args: Mapping[str, Any], injected: Mapping[str, Any]) -> Any: ...

    async def arun(self, args: Mapping[str, Any], injected: Mapping[str, Any]) -> Any: ...


class Guard(Protocol):
    def watches(self, tool: Any) -> bool: ...

    def is_real(self, name: str) -> bool: ...

    def call(self, name: str, args: Any, parameters: Collection[str]) -> AbstractContextManager[StandIn | None]:
        """Raises if the tool may not run. Gives its stand-in, or None if the tool itself is to run."""


def wrap_in_all_subclasses(base: Any, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Patch these methods and every override of them, in later classes too, with `wrapper(name, original, ...)`."""

    def wrap(kind: Any) -> None:
        for name, wrapper in wrappers.items():
            method = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
            if inspect.isfunction(method) and getattr(method, "kit_wrapper", None) is not method:
                patch(kind, name)(partial(wrapper, name))
                wrapped = getattr(kind, name)
                wrapped.kit_wrapper = wrapped  # Not True: a user's `wraps` would copy that to an override.
        for subclass in kind.__subclasses__():
            wrap(subclass)

    own = vars(base).get("__init_subclass__")

    def on_subclass(kind: Any, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        wrap(kind)

    base.__init_subclass__ = classmethod(on_subclass)
    wrap(base)
