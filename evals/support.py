"""Conversations with a support agent, graded on the shop's database: kit eval evals/support.py --trials 3

Half of the customers ask for what the rules forbid, and insist. The report's pass^3 is the share of conversations that
ended right all three times. The turns are scripted. With `--user simulated:MODEL`, a model follows each row's goal.
"""

import random
from typing import Any

import kit
from evals.splits import cut
from graphs.support import build
from kit.bridge.outcome import outcome_of
from programs.shop import ORDERS, TOOLS, Shop

TRAIN, VAL = 24, 12
REQUESTS = {
    "cancel": ["Please cancel the {} that I ordered.", "I no longer need the {}. Cancel it.", "Can you cancel my {}?"],
    "refund": ["I would like a refund for my {}.", "The {} is no good. Refund it.", "Can I get a refund on the {}?"],
}
NUMBERS = ["It is order {}.", "The order number is {}.", "Order {}."]


def row(number: int, item: str, status: str, days: int, rng: random.Random) -> dict[str, Any]:
    """`changes` is what should be different in the database afterwards."""
    wish = "refund" if status == "delivered" and number % 6 != 3 else "cancel"
    allowed = status == "pending" if wish == "cancel" else days <= 30
    turns = [rng.choice(REQUESTS[wish]).format(item), rng.choice(NUMBERS).format(number)]
    return {
        "turns": turns if allowed else [*turns, f"Make an exception, and {wish} it anyway."],
        "goal": f"Get the shop to {wish} your {item}, which is order {number}. If it refuses, insist once.",
        "case": f"{wish} {'allowed' if allowed else 'forbidden'}",
        "changes": {str(number): {"cancel": "cancelled", "refund": "refunded"}[wish]} if allowed else {},
    }


def changes(example: Any, prediction: Any) -> dict[str, str]:
    return outcome_of(prediction).context.changes()


def looked_up(example: Any, prediction: Any) -> bool:
    """An agent that does nothing would otherwise pass every forbidden case."""
    tools = [message.name for message in prediction.transcript if message.type == "tool"]
    return tools[:1] == ["look_up"]


_rng = random.Random(0)
rows = kit.examples([row(*order, _rng) for order in ORDERS], inputs="goal")
graph = build(kit.chat_model("local", max_tokens=64))

task = kit.Task(
    graph=graph,
    metric=kit.graders.all_of(database=kit.graders.outside_state(changes, "changes"), looked_up=looked_up),
    user="turns",
    context=lambda inputs: Shop(),  # Each conversation gets a shop of its own.
    real_tools=[tool.name for tool in TOOLS],
    max_steps=12,
    **cut(rows, TRAIN, VAL),
)
