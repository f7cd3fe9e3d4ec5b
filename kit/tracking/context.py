"""What is being tracked: the session of the process, and the run of the calling context."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kit.tracking.runs import Run
    from kit.tracking.session import Session

session: "Session | None" = None
current_run: "ContextVar[Run | None]" = ContextVar("kit_run", default=None)
