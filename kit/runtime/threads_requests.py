"""What a paused thread asks, and the answer that approves, rejects or edits each kind of request."""

from dataclasses import dataclass
from typing import Any

from langgraph.types import Interrupt, StateSnapshot

from kit.errors import KitError
from kit.runtime.answers import APPROVAL, UNKNOWN_EFFECT, is_request
from kit.runtime.checkpoints import Checkpointer
from kit.runtime.tools import unknown_effects

REVIEW = "review"  # LangChain's HumanInTheLoopMiddleware.
QUESTION = "question"  # Any other call of `interrupt`.


@dataclass(frozen=True)
class Request:
    id: str
    kind: str
    node: str | None
    value: Any

    @classmethod
    def of(cls, pause: Interrupt, node: str) -> Request:
        is_review = isinstance(pause.value, dict) and {"action_requests", "review_configs"} <= pause.value.keys()
        kind = pause.value["kind"] if is_request(pause) else REVIEW if is_review else QUESTION
        return cls(pause.id, kind, node, pause.value)

    def approval(self) -> Any:
        if self.kind == UNKNOWN_EFFECT:
            raise KitError(
                f"It is unknown whether {self.value['tool']} ran, so there is nothing to approve. Settle it."
            )
        return self._decisions({"type": "approve"}) if self.kind == REVIEW else True

    def rejection(self, reason: str | None) -> Any:
        if self.kind == REVIEW:
            return self._decisions({"type": "reject", **({"message": reason} if reason else {})})
        if self.kind == QUESTION and reason:
            # A node that tests its answer for truth would take any text for a yes.
            raise KitError(
                "This pause is the graph's own, so a rejection is False. To send text, resume with an answer."
            )
        return reason or False

    def revision(self, args: dict[str, Any]) -> Any:
        if self.kind == APPROVAL:
            return {"args": args}
        if self.kind != REVIEW or len(self.value["action_requests"]) != 1:
            raise KitError("This pause is not one tool call, so it has no arguments. Edit the state, or answer it.")
        [action] = self.value["action_requests"]
        return self._decisions(
            {"type": "edit", "edited_action": {"name": action["name"], "args": action["args"] | args}}
        )

    def text_arguments(self) -> set[str]:
        calls = [self.value] if self.kind == APPROVAL else self.value["action_requests"] if self.kind == REVIEW else []
        return {name for call in calls for name, value in call["args"].items() if isinstance(value, str)}

    def _decisions(self, decision: dict[str, Any]) -> dict[str, Any]:
        return {"decisions": [decision for _ in self.value["action_requests"]]}


def requests_of(saver: Checkpointer, thread_id: str, state: StateSnapshot) -> list[Request]:
    requests = {pause.id: Request.of(pause, task.name) for task in state.tasks for pause in task.interrupts}
    if any(task.error for task in state.tasks):
        requests |= {
            pause.id: Request.of(pause, "error_handler") for pause in saver.pauses.in_error_handlers(state.config)
        }
    answered = saver.pauses.answered(thread_id)
    still_open = [asked for asked in requests.values() if asked.kind != UNKNOWN_EFFECT and asked.id not in answered]
    unknown = [Request(effect["id"], UNKNOWN_EFFECT, None, effect) for effect in unknown_effects(saver, thread_id)]
    return still_open + unknown


def choose(requests: list[Request], prefix: str | None, thread_id: str) -> Request:
    matches = [request for request in requests if request.id.startswith(prefix or "")]
    if len(matches) == 1:
        return matches[0]
    if not requests:
        raise KitError(f"Thread {thread_id!r} is not waiting for that; someone may have answered already.")
    waiting = ", ".join(request.id[:8] for request in requests)
    problem = f"has no single request {prefix!r}" if prefix else f"has {len(requests)} requests"
    raise KitError(f"Thread {thread_id!r} {problem}. Name one of those that are waiting: {waiting}.")
