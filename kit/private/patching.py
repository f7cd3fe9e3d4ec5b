"""Replacing another library's attribute, with a check that it is still what the kit takes it for."""

import asyncio
import functools
import inspect
from annotationlib import Format
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any

from kit.errors import KitError

# Yields each request to send, and is given its reply or its error. Serves sync and async calls alike.
type Plan[Request] = Generator[Request | Blocking, Any, Any]


class Blocking(functools.partial[Any]):
    """Work that a plan yields in place of a request, so that it stays off an event loop."""


def patch(owner: Any, name: str, takes: Iterable[str] = ()) -> Callable[[Callable[..., Any]], None]:
    """Decorates `replacement(original, ...)`, and puts it in the place of `owner.name`, which must take `takes`."""
    original: Any = getattr(owner, name, None)
    signature = inspect.signature(original, annotation_format=Format.FORWARDREF) if callable(original) else None
    if signature is None or not set(takes) <= signature.parameters.keys():
        target = ".".join(filter(None, (getattr(owner, "__module__", None), owner.__name__, name)))
        raise KitError(
            f"The kit hooks into {target}({', '.join(takes)}), which this version of the library does not have. "
            "Upgrade the kit, or install a version of the library within the kit's range."
        )

    def install(replacement: Callable[..., Any]) -> None:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await replacement(original, *args, **kwargs)

        def called(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, functools.wraps(original)(awaited if inspect.iscoroutinefunction(original) else called))

    return install


def follow[Request](plan: Plan[Request], send: Callable[[Request], Any]) -> Any:
    try:
        request = next(plan)
        while True:
            try:
                reply = request() if isinstance(request, Blocking) else send(request)
            except BaseException as error:
                request = plan.throw(error)
            else:
                request = plan.send(reply)
    except StopIteration as end:
        return end.value


async def afollow[Request](plan: Plan[Request], send: Callable[[Request], Awaitable[Any]]) -> Any:
    try:
        request = next(plan)
        while True:
            try:
                reply = await (asyncio.to_thread(request) if isinstance(request, Blocking) else send(request))
            except BaseException as error:
                request = plan.throw(error)
            else:
                request = plan.send(reply)
    except StopIteration as end:
        return end.value
