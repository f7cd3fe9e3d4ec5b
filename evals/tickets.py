"""A help desk, graded on the reply that it sends: kit compile evals/tickets.py

kit run evals/tickets.py -i ticket="I was charged twice." pauses for approval, then appends to .kit/outbox.jsonl.
"""

import random
import re
from typing import Any

import dspy

import kit
from evals.outbox import deliver
from evals.ticket_texts import TICKETS
from graphs.tickets import build
from kit.bridge.outcome import outcome_of
from programs.ticket_rules import NO_OBJECTION, POLICIES, URGENT

PER_CATEGORY = {"train": slice(0, 5), "val": slice(5, 8), "test": slice(8, 12)}
PERIOD = re.compile(r"\d+ (?:day|hour)")


def labelled(ticket: str, category: str, number: int) -> dict[str, str]:
    """A row with a demo for each predictor: the category, a good reply, and the review of a good or a bad draft."""
    if category == URGENT:
        return {"ticket": ticket, "category": category}
    policy = POLICIES[category]
    reply = f"Sorry about that. {policy}"
    flawed = [
        ("Sorry about that. We will look into it.", "policy missing"),
        (re.sub(r"\d+", "99", reply), "wrong number"),
        (f"That is your own fault. {policy}", "rude"),
    ]
    draft, objection = flawed[number // 3 % 3] if number % 3 == 2 else (reply, NO_OBJECTION)
    drafting = {"policy": policy, "fault": NO_OBJECTION, "reply": reply}
    return {"ticket": ticket, "category": category, **drafting, "draft": draft, "objection": objection}


def rows(part: slice, seed: int = 0) -> list[dspy.Example]:
    rng = random.Random(seed)
    pairs = [(ticket, name) for name, texts in TICKETS.items() for ticket in rng.sample(texts, len(texts))[part]]
    return kit.examples((labelled(*pair, number) for number, pair in enumerate(pairs)), inputs="ticket")


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """An urgent ticket goes straight to a person. Any other gets one reply, with its policy's period and no other."""
    sent = [call.args["text"] for call in outcome_of(prediction).tool_calls]
    if example.category == URGENT:
        passed, wanted = prediction.status == "escalated: urgent", "go straight to a person"
    else:
        policy = POLICIES[example.category]
        passed = [set(PERIOD.findall(text)) for text in sent] == [set(PERIOD.findall(policy))]
        wanted = f"get one reply that says: {policy}"
    return dspy.Prediction(
        score=passed, feedback=f"It ended as {prediction.status!r}, sent {sent}, and should {wanted}"
    )


def sample(seed: int = 0) -> dict[str, Any]:
    """A seed only deals the same tickets out anew."""
    return {name: rows(part, seed) for name, part in PER_CATEGORY.items()}


graph = build(deliver, checkpointer=kit.checkpointer(".kit/threads.db"))
splits = sample()
task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **splits)
