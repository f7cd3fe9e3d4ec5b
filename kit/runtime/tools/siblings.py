"""Parallel async calls in one node, when one of them pauses.

`asyncio.gather` raises the first pause at once and abandons the other calls, whose effects the end of the run would
then cut off half-way. So a pause waits for the calls under way, and no call starts after it.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langgraph.errors import GraphInterrupt


class Siblings:
    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._running: set[int] = set()
        self._pauses: dict[int, GraphInterrupt] = {}
        self._raised: GraphInterrupt | None = None

    @asynccontextmanager
    async def join(self) -> AsyncIterator[None]:
        if self._raised:
            raise self._raised
        ticket = next(self._tickets)
        self._running.add(ticket)
        try:
            yield
        except GraphInterrupt as pause:
            self._pauses[ticket] = pause
        else:
            return
        finally:
            self._running.remove(ticket)
        await asyncio.sleep(0)  # lets the calls that were gathered with this one join
        while self._running:
            await asyncio.sleep(0.005)
        self._raised = self._pauses[min(self._pauses)]
        raise self._raised
