"""A supervisor's one model step, and the handle by which it runs a worker a step at a time."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import dspy
from langgraph.pregel import Pregel

from programs.drafts import Changes, checked_out

CONTINUE, STOP, REDO = "continue", "stop", "redo "


class Point(TypedDict):
    """A place to go on from: a checkpoint of the worker's thread, and its draft as it was then."""

    thread: str
    checkpoint: str | None
    workspace: str
    draft: str
    changes: Changes


class Step(TypedDict):
    name: str
    report: str
    before: Point


def advance(worker: Pregel, at: Point, payload: Any, pause_before: Sequence[str]) -> tuple[Point, dict[str, Any], bool]:
    """Run the worker from `at` to its next pause. Returns that point, the worker's state, and whether it has ended.

    From a point that the thread has already passed, this is a fork: the steps that came after stay in its history.
    """
    place = {"thread_id": at["thread"]} | ({"checkpoint_id": at["checkpoint"]} if at["checkpoint"] else {})
    options: Any = {"stream_mode": "checkpoints", "interrupt_before": pause_before, "durability": "sync"}
    with checked_out(at["workspace"], at["draft"], at["changes"]) as changes:
        *_, last = worker.stream(payload, {"configurable": place}, **options)
    checkpoint = last["config"]["configurable"]["checkpoint_id"]
    return {**at, "checkpoint": checkpoint, "changes": changes}, last["values"], not last["next"]


class Watch(dspy.Signature):
    """Check the worker's last step. Continue if it is right. Redo a wrong step, with a note. Stop a harmful one."""

    task: str = dspy.InputField()
    steps: list[str] = dspy.InputField()
    verdict: str = dspy.OutputField()
    note: str = dspy.OutputField()


class Supervisor(dspy.Module):
    """It starts with demos, which show a small model what a verdict is."""

    def __init__(self) -> None:
        super().__init__()
        self.watch = dspy.Predict(Watch)
        task, chose = "Fix half(x). It should return x divided by 2.", "choose: maths.py, which has def half(x):"
        shown = [
            ([chose], CONTINUE, ""),
            (["choose: app.py, which has from maths import half"], f"{REDO}choose", "half is defined in maths.py."),
            ([chose, "edit: replaced `return x / 4` with `return x * 2`"], f"{REDO}edit", "Divide x by 2."),
            ([chose, "edit: replaced `return x / 4` with `return x / 2`"], CONTINUE, ""),
        ]
        self.watch.demos = [dspy.Example(task=task, steps=steps, verdict=v, note=note) for steps, v, note in shown]

    def forward(self, task: str, steps: list[Step]) -> dspy.Prediction:
        one_of: Any = Literal
        verdicts = (CONTINUE, *(REDO + step["name"] for step in steps), STOP)
        signature = self.watch.signature.with_updated_fields("verdict", type_=one_of[verdicts])
        return self.watch(task=task, steps=[f"{step['name']}: {step['report']}" for step in steps], signature=signature)


def describe(values: dict[str, Any], ended: bool) -> tuple[str, str]:
    """The name of the step that the coder has just taken, and what it did."""
    if not ended:
        lines = [line.partition(": ")[2] for line, path in values["matches"].items() if path == values["path"]]
        return "choose", f"{values['path']}, which has {' '.join(lines)}"
    if edit := values["edit"]:
        return "edit", f"replaced `{edit['old']}` with `{edit['new']}`"
    return "edit" if "code" in values else "choose", f"failed: {values['status']} ({values['problem']})"
