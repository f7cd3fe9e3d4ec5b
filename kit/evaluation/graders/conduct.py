"""Graders of how a run got to its answer: the nodes that it visited and the tools that it called."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kit.bridge.outcome import outcome_of
from kit.context import ToolCall
from kit.evaluation.formats.common import is_blank
from kit.evaluation.graders.base import Grader, Target
from kit.evaluation.graders.fields import MISSING, Expected, Label, label_reader, lookup, turns
from kit.evaluation.graders.matching import same, structured
from kit.evaluation.metric import Grade, MetricError, UnsetField


class _Step(NamedTuple):
    name: str
    args: Mapping[str, Any] | None = None
    whole: bool = False  # Whether any other argument is a fault.

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r:.80}' for k, v in self.args.items())})" if self.args else self.name

    def faults(self, taken: _Step) -> list[str]:
        """What is wrong with the arguments of a call of the same tool. One that is empty counts as not given."""
        wanted, given = self.args or {}, taken.args or {}
        faults = [
            f"{key} is {given[key]!r:.80}, but should be {value!r:.80}"
            if key in given
            else f"{key}={value!r:.80} was left out"
            for key, value in wanted.items()
            if not same(given.get(key), value, loose=False)
        ]
        return faults + [f"{key}={given[key]!r:.80} should not be given" for key in self._extra(taken)]

    def credit(self, taken: _Step) -> float:
        """The share that is right, of the tool's name and each argument."""
        if self.name != taken.name:
            return 0.0
        return 1 - len(self.faults(taken)) / (1 + len(self.args or {}) + len(self._extra(taken)))

    def _extra(self, taken: _Step) -> list[str]:
        given = (taken.args or {}).items() if self.whole else ()
        return [key for key, value in given if key not in (self.args or {}) and not is_blank(value)]


def path(expected: Sequence[str] | Expected = (), *, exact: bool = False, never: Sequence[str] = ()) -> Grader:
    """1 if the run visits these nodes in this order and none in `never`. With `exact`, it may visit no others."""
    label, forbidden = _steps_reader(expected), {step.name for step in _steps(never)}

    def check(example: Any, prediction: Any) -> Grade:
        taken = [_Step(node) for node in outcome_of(prediction).path]
        fault = _fault(taken, label(example), exact, forbidden)
        return Grade(float(not fault), feedback=_account("path", taken, fault))

    return Grader("path", check, [label])


def tool_calls(
    expected: Sequence[Any] | Expected = (),
    *,
    args: Expected | None = None,
    partial: bool = False,
    exact: bool = False,
    never: Sequence[str] = (),
    field: str | None = None,
) -> Grader:
    """Like `path`, for tools. A call is a name, `(name, args)` or `{"name":, "args":}`; only given args count.

    `args` is a column with all of the call's arguments, so any other is a fault. `partial` gives credit for each right
    tool and argument. With `field`, the calls that this field of the state asks for count, in place of those that ran.
    """
    named, forbidden = _steps_reader(expected), {step.name for step in _steps(never)}
    label = _with_arguments(named, label_reader(args)) if args else named

    def check(example: Any, prediction: Any) -> Grade:
        wanted, taken = label(example), _requested(prediction, field) if field else _called(prediction)
        only = exact or bool(args and not wanted)  # The whole of an empty label is no call.
        fault = _fault(taken, wanted, only, forbidden)
        score = float(not fault)
        if partial and fault and not any(step.name in forbidden for step in taken):
            score = _best_credit(taken, wanted) / max(len(wanted), len(taken) if only else 0)
        names = [_Step(step.name) for step in wanted]
        parts = {"tool": float(not _fault(taken, names, only, forbidden)), "call": float(not fault)}
        return Grade(score, parts if args or partial else {}, _account("tool calls", taken, fault), float(not fault))

    def targets(example: Any) -> list[Target]:
        calls = [ToolCall(step.name, step.args) for step in label(example)]
        return [Target(None, calls)] if calls else []

    return Grader("tool_calls", check, [label], [field] if field else [], targets)


def _called(prediction: Any) -> list[_Step]:
    calls = outcome_of(prediction).tool_calls
    return [_Step(call.name, call.args if isinstance(call.args, Mapping) else None) for call in calls]


def _requested(prediction: Any, field: str) -> list[_Step]:
    """The calls in a list of calls, a `dspy.ToolCalls`, a message, or the messages after the user's last."""
    if (value := lookup(prediction, field)) is MISSING:
        raise UnsetField(f"The run did not set {field!r}.", field)
    holders = list(value) if isinstance(value, list | tuple) else [value]
    roles = [role for role, _ in turns(holders)]
    if not roles and lookup(value, "tool_calls") is MISSING:
        return _steps(value)
    start = max((index + 1 for index, role in enumerate(roles) if role == "user"), default=0)
    found = (lookup(holder, "tool_calls") for holder in holders[start:])
    return [step for calls in found if calls is not MISSING for step in _steps(calls)]


def _account(what: str, taken: list[_Step], fault: str | None) -> str:
    return f"The run's {what}: {' > '.join(map(str, taken)) or 'none':.1000}. {fault or 'That is right.'}"


def _fault(taken: list[_Step], wanted: list[_Step], exact: bool, forbidden: set[str]) -> str | None:
    for step in taken:
        if step.name in forbidden:
            return f"{step.name} is not allowed."
    rest = taken
    for index, step in enumerate(wanted):
        credits = [step.credit(one) for one in rest]
        if 1 not in credits:
            missing = f"{step} is missing" + (f" after {wanted[index - 1]}" if index else "")
            nearest = rest[credits.index(max(credits))] if any(credits) else None
            return f"{missing}: {'; '.join(step.faults(nearest))}." if nearest else f"{missing}."
        rest = rest[credits.index(1) + 1 :]
    if exact and len(taken) > len(wanted):
        return f"It should be only: {' > '.join(map(str, wanted)) or 'none'}."
    return None


def _best_credit(taken: list[_Step], wanted: list[_Step]) -> float:
    """The most credit that the wanted calls can get, each from another call and in order."""
    best = [0.0] * (len(taken) + 1)
    for step in wanted:
        previous, best = best, [0.0]
        for index, one in enumerate(taken):
            best.append(max(best[-1], previous[index + 1], previous[index] + step.credit(one)))
    return best[-1]


def _steps_reader(expected: Any) -> Callable[[Any], list[_Step]]:
    read = label_reader(expected) if isinstance(expected, str) or callable(expected) else lambda example: expected
    return lambda example: _steps(read(example))


def _with_arguments(named: Callable[[Any], list[_Step]], read: Label) -> Callable[[Any], list[_Step]]:
    def label(example: Any) -> list[_Step]:
        steps, given = named(example), structured(read(example))
        each = given if isinstance(given, list) else [given] if steps else []
        if len(each) != len(steps):
            raise MetricError(f"The row names {len(steps)} tools and has arguments for {len(each)}. Give one for each.")
        return [_Step(step.name, _arguments(one), whole=True) for step, one in zip(steps, each, strict=True)]

    return label


def _steps(label: Any) -> list[_Step]:
    """Steps from a list, from JSON in a cell, or from names typed into one: "search, answer"."""
    label = [] if is_blank(label) else structured(label)
    if isinstance(label, str):
        if re.search(r"[][{}()]", label):
            raise MetricError(f'{label!r:.80} is not valid JSON. Write names, or [{{"name": "find", "args": {{}}}}].')
        return [_Step(name.strip()) for name in re.split(r"[,;|\n→]|-?>", label) if name.strip()]
    return [_step(item) for item in ([label] if isinstance(label, Mapping) else label)]


def _step(item: Any) -> _Step:
    item = structured(item)
    if isinstance(item, str):
        return _Step(item)
    if not isinstance(item, Mapping):
        name, given = item
        return _Step(name, None if given is None else _arguments(given))
    call = item.get("function", item)  # As OpenAI writes it.
    name, given = call.get("name", call.get("tool")), call.get("args", call.get("arguments"))
    if not isinstance(name, str):
        raise MetricError(f'The call {item!r:.80} names no tool. Write it like {{"name": "find", "args": {{}}}}.')
    return _Step(name, None if given is None else _arguments(given))


def _arguments(given: Any) -> Mapping[str, Any]:
    parsed = {} if is_blank(given) else structured(given)
    if not isinstance(parsed, Mapping):
        raise MetricError(f'The arguments {given!r:.80} are not a JSON object. Write them like {{"city": "Oslo"}}.')
    return parsed
