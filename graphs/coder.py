"""Find the file, read it and propose one edit, which waits as "needs review" until a person approves it.

START -> search -> choose -> read -> propose -> check -> apply -> END
                                        ^---------'  (with the reason, if the edit is refused)
"""

from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit
from kit.runtime.exits import RUNNING, guarded, proceed
from programs.coder import NEEDS_REVIEW, NO_PROBLEM, FileChooser, apply_edit, editor
from programs.workspace import Edit, Refused, Workspace

MAX_PROPOSALS = 2


class State(TypedDict, total=False):
    workspace: str
    task: str
    matches: dict[str, str]
    path: str
    code: str
    sha256: str
    old: str
    new: str
    problem: str
    refusals: int
    edit: Edit | None
    diff: str
    status: str


def search(state: State) -> State:
    workspace = Workspace(state["workspace"])
    matches = workspace.search(state["task"])
    fresh = State(workspace=str(workspace.root), problem=NO_PROBLEM, refusals=0, edit=None, diff="")
    return {**fresh, "matches": matches, "status": RUNNING if matches else "nothing found"}


def read(state: State) -> State:
    try:
        code, sha256 = Workspace(state["workspace"]).read(state["path"])
    except Refused as reason:
        return {"problem": str(reason), "status": "refused"}
    return {"code": code, "sha256": sha256}


def check(state: State) -> State:
    edit = Edit(path=state["path"], sha256=state["sha256"], old=state["old"], new=state["new"])
    try:
        return {"diff": Workspace(state["workspace"]).preview(edit), "edit": edit, "status": NEEDS_REVIEW}
    except Refused as reason:
        status = RUNNING if state["refusals"] + 1 < MAX_PROPOSALS else "refused"
        return {"problem": str(reason), "refusals": state["refusals"] + 1, "status": reason.status or status}


def apply(state: Any) -> dict[str, Any]:
    result = apply_edit(state["workspace"], **state["edit"])
    return result or {"status": result["error"], "problem": result["message"]}


def build(checkpointer: Any = None, apply: Any = apply) -> CompiledStateGraph:
    builder = StateGraph(State).add_node(search).add_node(read).add_node(check).add_node("apply", apply)
    builder.add_node("choose", guarded(kit.node(FileChooser()))).add_node("propose", guarded(kit.node(editor())))
    for node, following in [("search", "choose"), ("choose", "read"), ("read", "propose"), ("propose", "check")]:
        builder.add_conditional_edges(node, proceed, {"next": following, "exit": END})
    builder.add_conditional_edges(
        "check",
        lambda state: "review" if state["edit"] else proceed(state),
        {"review": "apply", "next": "propose", "exit": END},
    )
    return builder.add_edge(START, "search").add_edge("apply", END).compile(checkpointer=checkpointer)


graph = build(kit.checkpointer(".kit/threads.db"))
