"""Keeping an answer with the pause that it was given for.

LangGraph stores a bare answer and hands it to the node's next pause on a later resume. It does the same with an
addressed answer to a node's first pause, if that is sent twice.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from langgraph._internal._constants import NULL_TASK_ID, RESUME
from langgraph.pregel import _algo
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._task_status import read_task_statuses
from langgraph.pregel._utils import is_xxh3_128_hexdigest
from langgraph.types import Command, Interrupt

from kit.runtime.answers import check_answer, is_request

Applies = Callable[[dict[str, Any], list[Interrupt]], bool]
_cases: list[Applies] = []


class _Repeatable(dict[str, Any]):
    pass


def repeatable(answers: dict[str, Any]) -> dict[str, Any]:
    """Answers by the id of their pause, which a task that has taken them already ignores."""
    _skip_repeated_answers()
    return _Repeatable(answers)


def address_answers(applies: Applies) -> None:
    """In runs for which `applies(settings, pauses)`, an answer reaches only the pause that was on show."""
    _cases.append(applies)
    _address_in_those_cases()


@cache
def _address_in_those_cases() -> None:
    first = PregelLoop._first

    @wraps(first)
    def first_with_addressed_answer(loop: PregelLoop, **options: Any) -> Any:
        writes = loop.checkpoint_pending_writes
        pending = [pause for status in read_task_statuses(writes).values() for pause in status.pending_interrupts]
        if pending and any(applies(loop.config["configurable"], pending) for applies in _cases):
            loop.checkpoint_pending_writes = [write for write in writes if write[:2] != (NULL_TASK_ID, RESUME)]
            if isinstance(loop.input, Command) and loop.input.resume is not None:
                loop.input = _addressed(loop.input, pending)
        return first(loop, **options)

    PregelLoop._first = first_with_addressed_answer  # type: ignore[method-assign, assignment]


def _addressed(command: Command[Any], pending: list[Interrupt]) -> Command[Any]:
    answers = command.resume
    if not (isinstance(answers, dict) and answers and all(map(is_xxh3_128_hexdigest, answers))):
        if len({pause.id for pause in pending}) > 1:
            return command
        answers = {pending[0].id: answers}
    for pause in pending:
        if is_request(pause) and pause.id in answers:
            check_answer(pause.value["kind"], answers[pause.id])
    return replace(command, resume=repeatable(answers))


@cache
def _skip_repeated_answers() -> None:
    scratchpad = _algo._scratchpad

    @wraps(scratchpad)
    def with_new_answers(parent: Any, writes: Any, task_id: str, namespace: str, answers: Any, *steps: int) -> Any:
        if isinstance(answers, _Repeatable) and any(write[:2] == (task_id, RESUME) for write in writes):
            first = _algo._interrupt_id(namespace, 0)
            answers = {pause: answer for pause, answer in answers.items() if pause != first}
        return scratchpad(parent, writes, task_id, namespace, answers, *steps)

    _algo._scratchpad = with_new_answers  # type: ignore[assignment]
