"""Graders of how a run got to its answer: the nodes that it visited and the tools that it called."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kit.bridge.outcome import outcome_of
from kit.evaluation.graders.base import Expected, Grader, label_reader
from kit.evaluation.graders.matching import same, structured
from kit.evaluation.metric import Grade


class _Step(NamedTuple):
    name: str
    args: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r:.80}' for k, v in self.args.items())})" if self.args else self.name

    def is_met_by(self, taken: "_Step") -> bool:
        return self.name == taken.name and all(
            key in taken.args and same(taken.args[key], value, loose=False) for key, value in self.args.items()
        )


def path(expected: Sequence[str] | Expected = (), *, exact: bool = False, never: Sequence[str] = ()) -> Grader:
    """1 if the run visits these nodes in this order and none in `never`. With `exact`, it may visit no others."""

    def visited(prediction: Any) -> list[_Step]:
        return [_Step(node, {}) for node in outcome_of(prediction).path]

    return _sequence_grader("path", visited, expected, exact, never)


def tool_calls(expected: Sequence[Any] | Expected = (), *, exact: bool = False, never: Sequence[str] = ()) -> Grader:
    """Like `path`, for tools. A call is a name, `(name, args)` or `{"name":, "args":}`; only given args count."""

    def called(prediction: Any) -> list[_Step]:
        return [_Step(call.name, call.args) for call in outcome_of(prediction).tool_calls]

    return _sequence_grader("tool_calls", called, expected, exact, never)


def _sequence_grader(name: str, taken: Callable[[Any], list[_Step]], expected: Any, exact: bool, never: Any) -> Grader:
    read = label_reader(expected) if isinstance(expected, str) or callable(expected) else lambda example: expected
    forbidden = {step.name for step in _steps(never)}

    def label(example: Any) -> list[_Step]:
        return _steps(read(example))

    def check(example: Any, prediction: Any) -> Grade:
        steps = taken(prediction)
        fault = _fault(steps, label(example), exact, forbidden)
        account = f"The run's {name.replace('_', ' ')}: {' > '.join(map(str, steps)) or 'none':.1000}."
        return Grade(float(not fault), feedback=f"{account} {fault or 'That is right.'}")

    return Grader(name, check, [label])


def _fault(taken: list[_Step], wanted: list[_Step], exact: bool, forbidden: set[str]) -> str | None:
    for step in taken:
        if step.name in forbidden:
            return f"{step.name} is not allowed."
    remaining = iter(taken)
    for index, step in enumerate(wanted):
        if not any(map(step.is_met_by, remaining)):
            return f"{step} is missing" + (f" after {wanted[index - 1]}." if index else ".")
    if exact and len(taken) > len(wanted):
        return f"It should be only: {' > '.join(map(str, wanted)) or 'none'}."
    return None


def _steps(label: Any) -> list[_Step]:
    """Steps from a list, from JSON in a cell, or from names typed into one: "search, answer"."""
    label = structured(label) or []
    if isinstance(label, str):
        return [_Step(name.strip(), {}) for name in re.split(r"[,;|\n]|-?>", label) if name.strip()]
    return [_step(item) for item in ([label] if isinstance(label, Mapping) else label)]


def _step(item: Any) -> _Step:
    if isinstance(item, Mapping):
        return _Step(item["name"], item.get("args") or {})
    return _Step(item, {}) if isinstance(item, str) else _Step(*item)
