"""A pool of threads that can be walked away from."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from queue import SimpleQueue

from kit.context import Supervision

GRACE_SECONDS = 3.0  # A little longer than a row in flight is given to end.


def as_finished[T, R](
    work: Callable[[T], R], items: Sequence[T], workers: int, supervising: AbstractContextManager[Supervision]
) -> Generator[R]:
    """Yield results as they finish, starting items in order.

    When the reader stops, or on Ctrl-C, no further item starts, and those in flight end at their next model call or
    node. Unlike `ThreadPoolExecutor`, this holds no future for each item, and a hung call cannot hold up the exit.
    """
    context = copy_context()
    stop = context.run(supervising.__enter__).stop
    pending = iter(items)
    finished: SimpleQueue[tuple[R | None, BaseException | None]] = SimpleQueue()
    idle = threading.Semaphore(0)

    def serve() -> None:
        for item in pending:
            if stop.is_set():
                break
            try:
                finished.put((context.copy().run(work, item), None))
            except BaseException as error:
                finished.put((None, error))
        idle.release()

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(workers, len(items)))]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            result, error = finished.get()
            if error:
                raise error
            yield result  # type: ignore[misc]
    finally:
        context.run(supervising.__exit__, None, None, None)
        all(idle.acquire(timeout=GRACE_SECONDS) for thread in threads if thread.ident)
