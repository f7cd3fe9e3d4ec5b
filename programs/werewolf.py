"""A player of Werewolf, who speaks and votes from what one seat has heard."""

import logging
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import dspy

from kit.models.failures import classify

logger = logging.getLogger(__name__)

GOALS = {
    "wolf": "You are a wolf in a game of Werewolf. Get rid of the others, and hide that you are a wolf.",
    "seer": "You are the seer in a game of Werewolf. Tell the others who is a wolf, and vote for a wolf.",
    "villager": "You are a villager in a game of Werewolf. Find out who is a wolf, and vote for a wolf.",
}


class Seat(TypedDict):
    """All that a player is given. The game's state, with everyone's role, is not in it."""

    name: str
    role: str
    heard: list[str]
    choices: list[str]


class Speak(dspy.Signature):
    heard: list[str] = dspy.InputField()
    say: str = dspy.OutputField(desc="One short sentence.", max_length=120)


class Vote(dspy.Signature):
    heard: list[str] = dspy.InputField()
    choices: list[str] = dspy.InputField()
    vote: str = dspy.OutputField()


class Player(dspy.Module):
    """Each role has a player of its own, so that compiling never puts a wolf's night among a villager's demos."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self.speaker = dspy.Predict(Speak.with_instructions(GOALS[role]))
        self.voter = dspy.Predict(Vote.with_instructions(GOALS[role]))

    def speak(self, seat: Seat) -> str:
        return self.speaker(heard=seat["heard"]).say

    def vote(self, seat: Seat) -> str:
        one_of: Any = Literal
        ballot = self.voter.signature.with_updated_fields("vote", type_=one_of[tuple(seat["choices"])])
        return self.voter(heard=seat["heard"], choices=seat["choices"], signature=ballot).vote


def or_pass(move: Callable[[Seat], str], seat: Seat) -> str | None:
    """A player who fails says nothing, or abstains. A fault that every player would meet, like a bad key, is raised."""
    try:
        return move(seat)
    except Exception as error:
        if classify(error) == "fatal":
            raise
        logger.info("%s passes after %s.", seat["name"], type(error).__name__)
        return None
