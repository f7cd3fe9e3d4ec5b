"""Kill a run with approvals and effects at seeded random moments, and count what was lost or repeated.

python -m benchmarks.crashes [--kills 200] [--db postgresql://...]
"""

import argparse
import os
import random
import signal
import tempfile
import time
import traceback
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph

import kit
from kit.runtime.threads import Threads

ROUNDS = 3


class State(TypedDict):
    messages: kit.Messages
    round: int


class World:
    """What happened outside the database, in a file that outlives each process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def note(self, kind: str, text: str) -> None:
        with self.path.open("a") as file:
            file.write(f"{kind} {text}\n")

    def notes(self, kind: str) -> list[str]:
        return [line.partition(" ")[2] for line in self.path.read_text().splitlines() if line.startswith(f"{kind} ")]


def build(world: World) -> StateGraph:
    """Each round drafts at random, then sends once approved, while a subgraph bills once."""

    def act(name: str) -> str:
        time.sleep(0.002)
        world.note("effect", name)
        time.sleep(0.002)
        return name

    send, bill = kit.tool(act, name="send", approve=True), kit.tool(act, name="bill", once=True)

    def draft(state: State) -> dict[str, Any]:
        world.note("seen", ",".join(message.text for message in state["messages"]))
        return {"messages": [("ai", uuid.uuid4().hex[:8])], "round": state["round"] + 1}

    def sending(state: State) -> dict[str, Any]:
        world.note("seen", ",".join(message.text for message in state["messages"]))
        return {"messages": [("ai", send(name=f"send-{state['round']}"))]}

    def billing(state: State) -> dict[str, Any]:
        return {"messages": [("ai", bill(name=f"bill-{state['round']}"))]}

    accounts = StateGraph(State).add_node(billing).add_edge(START, "billing").compile()
    builder = StateGraph(State).add_node(draft).add_node(sending).add_node("accounts", accounts)
    builder.add_node("check", lambda state: {}).add_edge(["sending", "accounts"], "check")
    builder.add_edge(START, "draft").add_edge("draft", "sending").add_edge("draft", "accounts")
    return builder.add_conditional_edges("check", lambda state: "draft" if state["round"] < ROUNDS else END)


def finish(threads: Threads, thread_id: str, world: World) -> None:
    """Play the operator: approve every call, and settle an unknown effect by looking at the world."""
    known = threads.saver.index.summaries(thread_id)
    thread = threads.get(thread_id) if known else threads.run({"messages": ["go"], "round": 0}, thread_id)
    while thread.status != "done":
        request = thread.waiting[-1] if thread.waiting else None
        if request is None:
            thread = threads.resume(thread_id)
        elif request.kind == "approval":
            thread = threads.approve(thread_id, request.id)
        else:
            name = request.value["args"]["name"]
            world.note("settled", name)
            answer = {"result": name} if name in world.notes("effect") else {"retry": True}
            thread = threads.settle(thread_id, answer, request.id)


def was_killed(threads: Threads, thread_id: str, world: World, after: float | None) -> bool:
    """Work on the thread in a forked process, which has the libraries loaded already."""
    if (child := os.fork()) == 0:
        try:
            finish(threads, thread_id, world)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if after is not None:
        time.sleep(after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        raise RuntimeError(f"Thread {thread_id} could not be resumed.")
    while threads.saver.presence.is_running(thread_id):  # A Postgres server takes a moment to miss its client.
        time.sleep(0.001)
    return status < 0


def audit(threads: Threads, thread_id: str, world: World) -> Counter[str]:
    texts = [message.text for message in threads.get(thread_id).values["messages"]]
    effects = Counter(world.notes("effect"))
    due = [f"{tool}-{number}" for tool in ("send", "bill") for number in range(1, ROUNDS + 1)]
    forgotten = [seen for seen in world.notes("seen") if not ",".join(texts).startswith(seen)]
    return Counter(
        {
            "threads finished": 1,
            "effects": effects.total(),
            "effects settled by the operator": len(set(world.notes("settled"))),
            "lost steps": len(forgotten) + abs(1 + 3 * ROUNDS - len(texts)) + sum(name not in texts for name in due),
            "lost effects": sum(name not in effects for name in due),
            "repeated effects": effects.total() - len(effects),
        }
    )


def crash(kills: int, location: str, folder: Path, seed: int = 0) -> Counter[str]:
    chance, totals = random.Random(seed), Counter[str]()
    saver, whole_run = kit.checkpointer(location), None
    while totals["kills"] < kills:
        thread_id = uuid.uuid4().hex
        world = World(folder / thread_id)
        threads = Threads(build(world).compile(checkpointer=saver))
        started = time.perf_counter()
        for _ in range(min(5, kills - totals["kills"])):
            if not was_killed(threads, thread_id, world, whole_run and chance.uniform(0, whole_run / 2)):
                break
            totals["kills"] += 1
        else:
            was_killed(threads, thread_id, world, None)
        whole_run = whole_run or time.perf_counter() - started  # The first thread is left alone, to time a run.
        totals.update(audit(threads, thread_id, world))
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--db", help="a postgresql:// URL (default: a temporary SQLite file)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        totals = crash(args.kills, args.db or f"{folder}/threads.db", Path(folder))
    print("| Count | |\n| --- | --- |")
    for name, count in totals.items():
        print(f"| {name} | {count} |")


if __name__ == "__main__":
    main()
