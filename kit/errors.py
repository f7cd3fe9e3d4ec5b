"""The root of the kit's errors."""

from collections.abc import Iterator
from contextlib import contextmanager


class KitError(Exception):
    """A problem that the user can mend. The message names the cause and the mend."""


class MissingExtra(KitError):
    def __init__(self, extra: str) -> None:
        mend = f'Install the kit again with it: pip install "PATH/TO/THE/CLONE[{extra}]"'
        super().__init__(f"This needs the kit's extra `{extra}`. {mend}")


class Halt(BaseException):
    """Carries a `KitError` out through nodes, tools and optimizers that catch `Exception`."""

    def __init__(self, error: KitError) -> None:
        super().__init__(str(error))
        self.error = error


@contextmanager
def halts_as_errors() -> Iterator[None]:
    """Turn a `Halt` back into its error, at the boundary where user code expects an ordinary exception."""
    try:
        yield
    except Halt as halt:
        raise halt.error from halt.error.__cause__
