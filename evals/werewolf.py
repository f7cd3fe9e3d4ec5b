"""The village against wolves that play by lot: kit eval evals/werewolf.py

With the model on both sides, compiling could raise the village's score by making the wolves worse.
"""

import random
from typing import Any

import dspy

import kit
from evals.splits import cut
from graphs.werewolf import build
from programs.werewolf import Player, Seat

TRAIN, VAL, TEST = 16, 12, 24


class ByLot:
    """Accuses and votes at random, though always alike in the same seat."""

    def speak(self, seat: Seat) -> str:
        return f"I suspect {self.vote(seat)}."

    def vote(self, seat: Seat) -> str:
        return random.Random(repr(seat)).choice(seat["choices"])


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """The share of the wolves that were voted out. The village wins with all of them."""
    wolves = [name for name, role in prediction.roles.items() if role == "wolf"]
    free = [name for name in wolves if name in prediction.alive]
    feedback = f"The village never voted out {' or '.join(free)}." if free else None
    return dspy.Prediction(score=1 - len(free) / len(wolves), village_won=not free, feedback=feedback)


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    games = [{"seed": 10_000 * seed + number} for number in range(TRAIN + VAL + test)]
    return cut(kit.examples(games, inputs="seed"), TRAIN, VAL)


graph = build({"wolf": ByLot(), "seer": Player("seer"), "villager": Player("villager")})
task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **sample())
