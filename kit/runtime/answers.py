"""The two questions that a tool puts to a person, and the answers that each takes."""

from typing import Any

from langgraph.types import Interrupt

from kit.errors import KitError

APPROVAL = "approval"
UNKNOWN_EFFECT = "unknown_effect"

_CHOICES = {
    APPROVAL: 'True to approve, False or a reason to reject, or {"args": {...}} to edit and approve',
    UNKNOWN_EFFECT: '{"result": ...} if it happened, {"retry": True} to run it again, or False or a reason to give up',
}
# Any text is a reason to reject, which is not what someone who types one of these means.
_ASSENT = {"y", "yes", "ok", "okay", "true", "approve", "approved", "accept", "retry"}


def is_request(pause: Interrupt) -> bool:
    return isinstance(pause.value, dict) and pause.value.get("id") == pause.id and pause.value.get("kind") in _CHOICES


def is_refusal(answer: Any) -> bool:
    return answer is False or (isinstance(answer, str) and answer.strip(" \n.!").lower() not in _ASSENT)


def check_answer(kind: str, answer: Any) -> None:
    fields = list(answer) if isinstance(answer, dict) else None
    if kind == APPROVAL:
        understood = answer is True or (fields == ["args"] and isinstance(answer["args"], dict))
    else:
        understood = fields == ["result"] or (fields == ["retry"] and answer["retry"] is True)
    if not (understood or is_refusal(answer)):
        raise KitError(f"{answer!r} does not answer this {kind.replace('_', ' ')}. Answer {_CHOICES[kind]}.")
