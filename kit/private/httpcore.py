"""httpcore's private names. Its pools, behind httpx and most providers' clients, serve one event loop only."""

import copy
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kit.private.patching import patch


def keep_connections_apart(applies: Callable[[], bool]) -> None:
    """While `applies()`, send through a twin of each pool, so that two loops never meet on a kept connection."""
    for name in filter(find_spec, ("httpcore", "httpcore2")):
        _send_through_twin(import_module(name).AsyncConnectionPool, applies)


def _send_through_twin(kind: Any, applies: Callable[[], bool]) -> None:
    @patch(kind, "handle_async_request", takes=["request"])
    async def send_apart(send: Any, pool: Any, request: Any) -> Any:
        if applies() and "kit_twin" not in vars(pool):
            pool.kit_twin = twin = copy.copy(pool)
            twin._connections, twin._requests = [], []
        return await send(pool.kit_twin if applies() else pool, request)

    @patch(kind, "aclose")
    async def close_own(close: Any, pool: Any) -> None:
        await close(getattr(pool, "kit_twin", pool) if applies() else pool)
