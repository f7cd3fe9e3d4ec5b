"""Keeping an answer with the pause that it was given for.

LangGraph stores a bare answer and hands it to the node's next pause on a later resume. It does the same with an
addressed answer to a node's first pause, if that is sent twice.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, NULL_TASK_ID, RESUME
from langgraph.pregel import _algo
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._utils import is_xxh3_128_hexdigest
from langgraph.types import Command, Interrupt

from kit.private.langgraph.checkpoints import pending_pauses
from kit.private.langgraph.loop_start import before_loop_starts
from kit.private.patching import patch

Applies = Callable[[dict[str, Any], list[Interrupt]], bool]
Check = Callable[[Interrupt, Any], None]

# Before LangGraph 1.2.21, all the pauses of a task share one id, which cannot say what an answer is for.
_PAUSES_HAVE_OWN_IDS = hasattr(_algo, "_interrupt_id")
_cases: dict[Applies, Check | None] = {}


class _Repeatable(dict[str, Any]):
    pass


def repeatable(answers: dict[str, Any]) -> dict[str, Any]:
    """Answers by the id of their pause, which a task that has taken them already ignores."""
    return _Repeatable(answers)


def address_answers(applies: Applies, check: Check | None = None) -> None:
    """In runs for which `applies(settings, pauses)`, an answer reaches only the pause that was on show.

    `check(pause, answer)` may raise, before the answer is stored.
    """
    _cases[applies] = check
    before_loop_starts(_address)
    tell_pauses_apart()


def _address(loop: PregelLoop) -> None:
    writes, settings = loop.checkpoint_pending_writes, loop.config["configurable"]
    pending = pending_pauses(writes)
    if checks := [check for applies, check in _cases.items() if pending and applies(settings, pending)]:
        loop.checkpoint_pending_writes = [write for write in writes if write[:2] != (NULL_TASK_ID, RESUME)]
        if isinstance(loop.input, Command) and loop.input.resume is not None:
            loop.input = _addressed(loop.input, pending, filter(None, checks))


def _addressed(command: Command[Any], pending: list[Interrupt], checks: Iterable[Check]) -> Command[Any]:
    answers = command.resume
    if not (isinstance(answers, dict) and answers and all(map(is_xxh3_128_hexdigest, answers))):
        if len({pause.id for pause in pending}) > 1:
            raise RuntimeError("When there are multiple pending interrupts, you must specify the interrupt id.")
        answers = {pending[0].id: answers}
    for check in checks:
        for pause in pending:
            if pause.id in answers:
                check(pause, answers[pause.id])
    return replace(command, resume=repeatable(answers))


@cache
def tell_pauses_apart() -> None:
    """What `repeatable` needs, from before the first pause."""
    takes = ["parent_scratchpad", "pending_writes", "task_id", "resume_map", "step", "stop"]
    patch(_algo, "_scratchpad", takes)(_with_new_answers)
    if not _PAUSES_HAVE_OWN_IDS:
        patch(Interrupt, "from_ns", takes=["value", "ns"])(_numbered)


def _with_new_answers(original: Any, parent: Any, writes: Any, task: str, ns: str, answers: Any, *steps: int) -> Any:
    if answers and (taken := next((write[2] for write in writes if write[:2] == (task, RESUME)), None)):
        first = _algo._interrupt_id(ns, 0) if _PAUSES_HAVE_OWN_IDS else ns  # There, it is hashed already.
        if isinstance(answers, _Repeatable):
            answers = {pause: answer for pause, answer in answers.items() if pause != first}
        if not _PAUSES_HAVE_OWN_IDS and (later := _later_id(first, len(taken))) in answers:
            answers = {first: answers[later]}
    return original(parent, writes, task, ns, answers, *steps)


def _numbered(original: Any, value: Any, ns: str, **options: Any) -> Interrupt:
    scratchpad = (var_child_runnable_config.get() or {}).get("configurable", {}).get(CONFIG_KEY_SCRATCHPAD)
    pause = original(value, ns, **options)
    pause.id = _later_id(pause.id, len(scratchpad.resume) if scratchpad else 0)
    return pause


def _later_id(first: str, answered: int) -> str:
    return f"{int(first[:8], 16) ^ answered:08x}{first[8:]}"
