"""Running a model's Python in Monty, an interpreter that has no files, network or environment to give it."""

from collections.abc import Callable, Mapping
from typing import Any

from kit.errors import MissingExtra

MAX_SECONDS = 5  # Of the code's own running, without its waits for `functions`.
MAX_BYTES = 64_000_000
MAX_CALLS = 12


class CodeFailed(Exception):
    """The code's own fault. A function that raises it passes the message on to the code."""


def run(code: str, inputs: dict[str, Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """The value of the code's last line. It runs in a new process, and reaches nothing outside it but `functions`."""
    try:
        from pydantic_monty import Monty, MontyError
    except ImportError as error:
        raise MissingExtra("examples") from error
    calls: list[str] = []
    faults: list[BaseException] = []

    def offered(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls.append(name)
            if faults or len(calls) > MAX_CALLS:
                raise RuntimeError(f"The code may make at most {MAX_CALLS} calls.")
            try:
                return functions[name](*args, **kwargs)
            except CodeFailed as error:
                raise ValueError(str(error)) from None
            except BaseException as error:  # Such as an outage, which the code may neither read nor hide.
                faults.append(error)
                raise RuntimeError(f"{name} is not available.") from None

        return call

    limits: Any = {"max_feed_duration_secs": MAX_SECONDS, "max_memory": MAX_BYTES, "max_total_sleep_secs": 0}
    lookup = {name: offered(name) for name in functions}
    try:
        with Monty(max_processes=1) as pool, pool.checkout(limits=limits) as session:
            return session.feed_run(code, inputs=inputs, external_lookup=lookup, print_callback=lambda *_: None)
    except MontyError as error:
        raise CodeFailed(str(error)[:500]) from None
    finally:
        if faults:
            raise faults[0]
