"""A second agent watches the coder at work on a draft, and may stop it or send it back to an earlier step with a note.

START -> begin -> work -> watch -> apply -> END
                   ^--------|
                   '--- roll_back  (the worker's thread and its draft)
"""

from pathlib import Path
from typing import Any, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

import kit
from graphs import coder
from kit.runtime.exits import RUNNING, guarded
from kit.runtime.threads import new_id
from programs.coder import NEEDS_REVIEW, apply_edit
from programs.supervisor import CONTINUE, REDO, STOP, Point, Step, Supervisor, advance, describe
from programs.workspace import Edit, Workspace

PAUSES = ["choose", "read"]  # The worker waits before these nodes, and so after each of its model's decisions.


class State(TypedDict, total=False):
    workspace: str
    task: str
    at: Point
    steps: list[Step]
    offer: dict[str, Any]  # The worker's result so far, which counts only once the supervisor has accepted it.
    verdict: str
    note: str
    notes: list[str]
    edit: Edit | None
    diff: str
    problem: str
    status: str


def build(*, max_retries: int = 2, checkpointer: Any = None) -> CompiledStateGraph:
    # An edit to the draft needs nobody's approval. The one that the supervisor accepts still waits for a person's.
    worker = coder.build(
        checkpointer or InMemorySaver(), apply=lambda state: apply_edit.function(state["workspace"], **state["edit"])
    )
    supervisor = Supervisor()

    def begin(state: State) -> State:
        thread, workspace = f"worker-{new_id()}", str(Workspace(state["workspace"]).root)
        draft = str(Path(".kit/drafts", thread).resolve())
        start = Point(thread=thread, checkpoint=None, workspace=workspace, draft=draft, changes={})
        at, values, _ = advance(worker, start, {"workspace": draft, "task": state["task"]}, PAUSES)
        return State(workspace=workspace, at=at, steps=[], notes=[], edit=None, diff="", status=values["status"])

    def work(state: State) -> State:
        briefed: Command = Command(update={"task": "\nNote: ".join([state["task"], *state["notes"]])})
        at, values, ended = advance(worker, state["at"], briefed if state["notes"] else None, PAUSES)
        name, report = describe(values, ended)
        steps = [*state["steps"], Step(name=name, report=report, before=state["at"])]
        return {"at": at, "steps": steps, "offer": {key: values[key] for key in ("edit", "diff", "status")}}

    def watch(state: State) -> dict[str, Any]:
        said, offer = supervisor(task=state["task"], steps=state["steps"]), state["offer"]
        if said.verdict == CONTINUE:
            return {"verdict": CONTINUE, **offer, "status": NEEDS_REVIEW if offer["edit"] else offer["status"]}
        redo = RUNNING if len(state["notes"]) < max_retries else "out of retries"
        return {"verdict": said.verdict, "note": said.note, "status": "stopped" if said.verdict == STOP else redo}

    def roll_back(state: State) -> State:
        place = [REDO + step["name"] for step in state["steps"]].index(state["verdict"])
        before, kept = state["steps"][place]["before"], state["steps"][:place]
        return {"at": before, "steps": kept, "notes": [*state["notes"], state["note"]]}

    def after_watch(state: State) -> str:
        if state["status"] == RUNNING:
            return "work" if state["verdict"] == CONTINUE else "roll_back"
        return "apply" if state["status"] == NEEDS_REVIEW else END

    builder = StateGraph(State).add_node(begin).add_node(work).add_node("watch", guarded(watch))
    builder.add_node(roll_back).add_node("apply", coder.apply)
    builder.add_conditional_edges("begin", lambda state: state["status"] == RUNNING, {True: "work", False: END})
    builder.add_conditional_edges("watch", after_watch, ["work", "roll_back", "apply", END])
    builder.add_edge(START, "begin").add_edge("work", "watch").add_edge("roll_back", "work").add_edge("apply", END)
    return builder.compile(checkpointer=checkpointer)


graph = build(checkpointer=kit.checkpointer(".kit/threads.db"))
