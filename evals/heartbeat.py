"""An assistant that should speak up only when it matters: kit eval evals/heartbeat.py

kit worker evals/heartbeat.py --temporal ADDRESS          serves it
python -m evals.heartbeat --temporal ADDRESS --every 30   wakes it every 30 minutes
python -m evals.heartbeat --post "The backup failed."     leaves it an event; what it says goes to .kit/outbox.jsonl
"""

import argparse
import asyncio
import random
from datetime import timedelta

import dspy

import kit
from evals.outbox import deliver
from graphs.heartbeat import build
from graphs.store import FileStore
from kit.bridge.outcome import outcome_of
from programs.heartbeat import post

THINGS = ["backup", "payroll run", "nightly build", "data export", "mail sync", "price import", "audit", "deploy"]
EVENTS = {
    "notify": ["The {} failed.", "The {} is due in an hour and has not begun.", "The {} is stuck and needs a restart."],
    "sleep": ["The {} finished.", "The {} began on time.", "The {} passed all of its checks."],
}


def rows(things: list[str]) -> list[dspy.Example]:
    """Their owner is not the real one, whose notes and spending would otherwise change the scores."""
    labelled = [
        {"owner": "example", "notes": [], "event": event.format(thing), "action": action}
        for thing in things
        for action, events in EVENTS.items()
        for event in events
    ]
    return kit.examples(random.Random(0).sample(labelled, len(labelled)), inputs=["owner", "event"])


def metric(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return len(outcome_of(prediction).tool_calls) == (example.action == "notify")


store = FileStore(".kit/heartbeat.db")
graph = build(deliver, store, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=metric, train=rows(THINGS[:3]), val=rows(THINGS[3:5]), test=rows(THINGS[5:]))


async def schedule(address: str, minutes: float) -> None:
    from kit.temporal import DurableGraph, connect

    client = await connect(address)
    await DurableGraph(graph, "heartbeat").schedule(
        client, {"owner": "me"}, id="heartbeat", every=timedelta(minutes=minutes)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--temporal", metavar="ADDRESS", help="create or change the schedule")
    action.add_argument("--post", metavar="EVENT")
    parser.add_argument("--every", type=float, default=30, metavar="MINUTES")
    args = parser.parse_args()
    if args.post is not None:
        post(store, "me", args.post)
        return
    try:
        asyncio.run(schedule(args.temporal, args.every))
    except kit.KitError as error:
        parser.exit(1, f"{error}\n")
    print("Scheduled. To end it: temporal schedule delete --schedule-id heartbeat")


if __name__ == "__main__":
    main()
