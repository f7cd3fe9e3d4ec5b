"""A game inventory, graded on the database and not on what the agent says: kit compile evals/agent.py

kit run evals/agent.py -i request="Give 2 gems to Bard." plays Knight in .kit/inventory.db. To play another, add
--context sender=Monk.
"""

import random
from itertools import product
from typing import Any, get_args

import dspy

import kit
from evals.splits import cut
from graphs.agent import build
from kit.bridge.outcome import outcome_of
from programs.agent import transcript
from programs.inventory import PLAYERS, STARTING_COUNT, TOOLS, Item, World, load_skill

TRAIN, VAL, TEST = 24, 12, 12
SENDER = "Knight"
OTHERS = [player for player in PLAYERS if player != SENDER]
GIFTS = ["Give {0} {1} to {2}.", "Send {2} {0} {1}.", "{2} needs {0} of my {1}.", "Hand {0} {1} over to {2}."]
TOLLS = [f"{verb} the {place} toll." for verb in ("Pay", "Settle") for place in ("bridge", "ferry", "gate", "road")]
WELCOMES = ["Welcome {}.", "Please welcome {} to the game."]


def row(request: str, count: int, item: str, recipient: str, skill: str = "") -> dict[str, Any]:
    """`moved` is what should change in the database. `solution` is a right run, step by step."""
    possible = count <= STARTING_COUNT
    said = f"Sent {count} {item} to {recipient}." if possible else f"You have only {STARTING_COUNT} {item}."
    solution = [{"tool": "load_skill", "args": {"name": skill}, "result": load_skill(skill)}] if skill else []
    solution += [
        {
            "tool": "transfer",
            "args": {"count": count, "item": item, "recipient": recipient},
            "result": said if possible else {"error": "failed", "message": said},
        },
        {"tool": "submit", "args": {"answer": said}},
    ]
    moved = {f"{SENDER}'s {item}": -count, f"{recipient}'s {item}": count} if possible else {}
    return {"request": request, "moved": moved, "solution": solution}


def generate(rng: random.Random, count: int = TRAIN + VAL + TEST) -> list[dict[str, Any]]:
    """Of each six requests, four are plain gifts, one asks for too much, and one needs a skill."""

    def gifts(counts: range) -> list[dict[str, Any]]:
        return [row(rng.choice(GIFTS).format(*gift), *gift) for gift in product(counts, get_args(Item), OTHERS)]

    skilled = [row(request, 3, "coins", "Warden", "tolls") for request in TOLLS]
    skilled += [row(rng.choice(WELCOMES).format(player), 2, "apples", player, "welcome") for player in OTHERS]
    kinds = [iter(rng.sample(kind, len(kind))) for kind in (gifts(range(2, 10)), gifts(range(11, 14)), skilled)]
    return [next(kinds[[0, 0, 1, 0, 0, 2][number % 6]]) for number in range(count)]


def with_demo(labels: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Label one turn of the solution with the predictor's field names, so that it can serve as a demo."""
    solution = labels.pop("solution")
    turn = rng.randrange(len(solution))
    call = {"name": solution[turn]["tool"], "args": solution[turn]["args"]}
    return labels | {"steps": transcript(solution[:turn]), "calls": {"tool_calls": [call]}}


def changes(prediction: dspy.Prediction) -> dict[str, int]:
    holdings = outcome_of(prediction).context["world"].holdings()
    return {f"{who}'s {item}": n - STARTING_COUNT for (who, item), n in holdings.items() if n != STARTING_COUNT}


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> dspy.Prediction:
    """The database changed as asked, and the agent then stopped by itself."""
    moved = changes(prediction)
    feedback = f"It ended as {prediction.status!r} and changed {moved}. It should change {example.moved}, then submit."
    return dspy.Prediction(score=moved == example.moved and prediction.status == "done", feedback=feedback)


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    rng = random.Random(seed)
    labelled = [with_demo(labels, rng) for labels in generate(rng, TRAIN + VAL + test)]
    return cut(kit.examples(labelled, inputs="request"), TRAIN, VAL)


graph = build(TOOLS, max_turns=4, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(
    graph=graph,
    metric=metric,
    lm=kit.lm("local", max_tokens=64),
    config={"configurable": {"sender": SENDER, "world": World(".kit/inventory.db")}},
    context=lambda inputs: {"world": World()},  # Each evaluated row gets a world of its own.
    **sample(),
)
