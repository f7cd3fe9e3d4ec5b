"""Keeping a long run's prompt small, while its whole history stays in the state and so on disk."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import dspy
from dspy.utils.exceptions import AdapterParseError
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableLambda

from kit.errors import KitError
from kit.runtime.tools.values import as_text


class Compact(dspy.Signature):
    """Update an agent's notes with its newest steps. Keep every name, number and finding that the goal still needs."""

    goal: str = dspy.InputField()
    notes: str = dspy.InputField(desc="the notes so far")
    steps: str = dspy.InputField()
    findings: str = dspy.OutputField(desc="what is done and known, in the notes and in the steps, briefly")
    constraints: list[str] = dspy.OutputField(desc="rules that the steps add and the notes lack")
    open_work: str = dspy.OutputField(desc="what is still to do")


class Notes(TypedDict):
    covered: int
    """How many items of the history the notes stand for."""
    findings: str
    constraints: list[str]
    open_work: str


def compaction(
    *, history: str = "steps", goal: str = "goal", limit: int = 4000, keep: int = 1, program: dspy.Module | None = None
) -> Runnable[Any, dict[str, Any]]:
    """A node that writes `context`, the text for the model to read in place of the history, and `notes`.

    Once the items that the notes do not cover pass `limit` characters, `program` folds all but the last `keep` into the
    notes. The goal, the user's own messages and the constraints found so far are copied, never rewritten.
    """
    compact = program or dspy.Predict(Compact)
    if keep < 0 or limit <= 0:
        raise KitError("Compaction needs a `limit` above zero and a `keep` of zero or more.")

    def run(state: Any) -> dict[str, Any]:
        view = _View(state, history, goal, limit, keep)
        while request := view.next_request():
            try:
                view.fold(compact(**request))
            except AdapterParseError:
                break  # the steps stay in the context, and the next visit tries again
        return view.update()

    async def arun(state: Any) -> dict[str, Any]:
        view = _View(state, history, goal, limit, keep)
        while request := view.next_request():
            try:
                view.fold(await compact.acall(**request))
            except AdapterParseError:
                break
        return view.update()

    return RunnableLambda(run, arun, name="compaction")


class _View:
    def __init__(self, state: Any, history: str, goal: str, limit: int, keep: int) -> None:
        values = state if isinstance(state, Mapping) else vars(state)
        self._items: Sequence[Any] = values.get(history) or []
        self._goal = as_text(values[goal]) if goal in values else ""
        if not self._goal and not any(map(_is_pinned, self._items)):
            raise KitError(f"Compaction needs the goal, and the state has none under {goal!r}. Name its key in goal=.")
        self._limit, self._keep, self._folding = limit, keep, 0
        notes = values.get("notes")
        if notes and not (isinstance(notes, dict) and notes.keys() == Notes.__required_keys__):
            raise KitError("Compaction keeps its notes under the state key `notes`, which holds something else.")
        blank = Notes(covered=0, findings="", constraints=[], open_work="")
        # A history shorter than the notes was started afresh.
        self._notes = notes if notes and notes["covered"] <= len(self._items) else blank
        self._recent = [_line(item) for item in self._items[self._notes["covered"] :]]
        self._due = sum(map(len, self._recent)) > limit

    def next_request(self) -> dict[str, str] | None:
        """The oldest steps first, at most about twice the limit at a time, so that a long backlog fits the model."""
        foldable = self._recent[: max(0, len(self._recent) - self._keep)] if self._due else []
        self._folding = size = 0
        while self._folding < len(foldable) and size < 2 * self._limit:
            size += len(foldable[self._folding])
            self._folding += 1
        if not self._folding:
            return None
        goal = self._goal or "\n".join(_line(item) for item in self._items if _is_pinned(item))
        return {"goal": goal, "notes": self._notes_text(), "steps": "\n".join(foldable[: self._folding])}

    def fold(self, summary: Any) -> None:
        self._notes = Notes(
            covered=self._notes["covered"] + self._folding,
            findings=summary.findings or self._notes["findings"],
            constraints=list(dict.fromkeys([*self._notes["constraints"], *summary.constraints])),
            open_work=summary.open_work,
        )
        del self._recent[: self._folding]

    def update(self) -> dict[str, Any]:
        pinned = [_line(item) for item in self._items[: self._notes["covered"]] if _is_pinned(item)]
        parts = [self._goal and f"Goal: {self._goal}", *pinned, self._notes_text(), *self._recent]
        return {"notes": self._notes, "context": "\n".join(filter(None, parts))}

    def _notes_text(self) -> str:
        notes = self._notes
        parts = {
            "Constraints": "; ".join(notes["constraints"]),
            "So far": notes["findings"],
            "To do": notes["open_work"],
        }
        return "\n".join(f"{title}: {text}" for title, text in parts.items() if text)


def _is_pinned(item: Any) -> bool:
    return isinstance(item, HumanMessage | SystemMessage)


def _line(item: Any) -> str:
    if not isinstance(item, BaseMessage):
        return as_text(item)
    calls = [f"{call['name']}({as_text(call['args'])})" for call in getattr(item, "tool_calls", [])]
    return " ".join(filter(None, [f"{item.type}:", item.text, *calls]))
