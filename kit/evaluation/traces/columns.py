"""The columns that a row from a trace has beside its inputs and labels. They mean the same when read from a file."""

from collections.abc import Mapping, Sequence
from typing import Any

from kit.bridge.cells import written_value
from kit.evaluation.formats.common import DataError, is_blank

TRACE, THREAD, THUMB, FEEDBACK, SERVED = "trace_id", "thread_id", "thumb", "feedback", "served"
ABOUT = (SERVED, THUMB, FEEDBACK, THREAD, TRACE)
# These two are inputs, since stock optimizers and workers pass on nothing else, but the row runner takes them out.
THREAD_STATE, PAUSE_ANSWERS = "thread_state", "pause_answers"
REPLAYED = (THREAD_STATE, PAUSE_ANSWERS)


def is_from_trace(row: Any) -> bool:
    return hasattr(row, "keys") and all(name in row.keys() for name in (TRACE, THUMB, SERVED))  # noqa: SIM118


def labels_of(row: Any) -> dict[str, Any]:
    """What the row expects, without what it only says of its trace."""
    about = ABOUT if is_from_trace(row) else ()
    return {name: value for name, value in row.labels().items() if name not in about}


def thread_of(row: Any) -> str | None:
    return str(row[THREAD]) if is_from_trace(row) and not is_blank(row.get(THREAD)) else None


def thumb_of(row: Any) -> bool | None:
    return {"up": True, "down": False}.get(str(row[THUMB]).strip().lower()) if is_from_trace(row) else None


def complaint(row: Any) -> str | None:
    """What a judge or an optimizer is told of a thumbs-down."""
    if thumb_of(row) is not False:
        return None
    reply = "" if is_blank(row[SERVED]) else f" {row[SERVED]!r:.1000}"
    comment = "" if is_blank(row.get(FEEDBACK)) else f" They wrote: {row[FEEDBACK]}"
    return f"A user rejected the earlier response{reply}.{comment}"


def as_written(fields: Mapping[str, Any], inputs: Sequence[str], place: str) -> tuple[dict[str, Any], list[str]]:
    """A trace's row and its inputs, from a file that has a cell for each column: an empty label there is no label."""
    kept = {
        name: None if name in ABOUT and is_blank(value) else value
        for name, value in fields.items()
        if name in ABOUT or not is_blank(value) or (name in inputs and name not in REPLAYED and value is not None)
    }
    if kept[THUMB] is not None and thumb_of(kept) is None:
        raise DataError(f"{place} has the thumb {kept[THUMB]!r:.60}. Write up or down, or leave it empty.")
    kept |= {name: written_value(cell) for name in REPLAYED if isinstance(cell := kept.get(name), str)}
    for name, kind in ((THREAD_STATE, dict), (PAUSE_ANSWERS, list)):
        if not isinstance(kept.get(name, kind()), kind):
            raise DataError(f"{place} has {kept[name]!r:.60} under {name!r}, which is no JSON {kind.__name__}.")
    return kept, [name for name in (*inputs, *REPLAYED) if name in kept]
