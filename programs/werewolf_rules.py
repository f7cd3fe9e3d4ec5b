"""The moderator of Werewolf: it deals, counts the votes and decides who is told what. No model is involved."""

import operator
import random
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, TypedDict

from langgraph.types import Overwrite

from programs.hub import Hub, Message, inbox
from programs.werewolf import Seat

NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jade", "Kim", "Leo"]
ROLES = ["wolf", "wolf", "seer", "villager", "villager", "villager"]
MODERATOR, PACK = "Moderator", "wolves"
MAX_DAYS = 3


class Game(TypedDict, total=False):
    seed: int
    roles: dict[str, str]
    alive: list[str]
    day: int
    messages: Annotated[list[Message], operator.add]
    ballots: Annotated[dict[str, str | None], operator.or_]
    status: str  # playing, then village won, wolves won or day cap


def deal(game: Game) -> dict[str, Any]:
    rng = random.Random(game.get("seed", 0))
    roles = dict(zip(rng.sample(NAMES, len(ROLES)), rng.sample(ROLES, len(ROLES)), strict=True))
    table = Game(roles=roles, alive=list(roles), day=1, status="playing")
    pack = f" The wolves are {' and '.join(living(table, 'wolf'))}."
    briefings = [
        hub(table).direct(MODERATOR, name, f"You are {name}, a {role}.{pack if role == 'wolf' else ''}")
        for name, role in roles.items()
    ]
    return {**table, "seed": game.get("seed", 0), "messages": Overwrite(briefings), "ballots": Overwrite({})}


def hub(game: Game) -> Hub:
    return Hub(game["alive"], {PACK: living(game, "wolf")})


def living(game: Game, *roles: str) -> list[str]:
    return [name for name in game["alive"] if game["roles"][name] in roles]


def seat(game: Game, name: str, unsent: Iterable[Message] = ()) -> Seat:
    role = game["roles"][name]
    allies = living(game, "wolf") if role == "wolf" else [name]
    choices = [other for other in game["alive"] if other not in allies]
    return Seat(name=name, role=role, heard=inbox([*game["messages"], *unsent], name), choices=choices)


def dawn(game: Game) -> dict[str, Any]:
    """The seer learns one player's side, and the wolves' choice dies."""
    visions = [
        hub(game).direct(MODERATOR, seer, f"{seen} is {_side(game, seen)}.")
        for seer in living(game, "seer")
        if (seen := game["ballots"][seer])
    ]
    victim = _most_voted(game, living(game, "wolf"))
    return _remove(game, victim, visions, f"{victim or 'Nobody'} died in the night.")


def dusk(game: Game) -> dict[str, Any]:
    """The village's choice leaves, and their side is made public."""
    accused = _most_voted(game, game["alive"])
    news = f"{accused} is voted out, and was {_side(game, accused)}." if accused else "Nobody is voted out."
    update = _remove(game, accused, [], news)
    if update["status"] != "playing":
        return update
    return update | ({"status": "day cap"} if game["day"] == MAX_DAYS else {"day": game["day"] + 1})


def _side(game: Game, name: str) -> str:
    return "a wolf" if game["roles"][name] == "wolf" else "not a wolf"


def _most_voted(game: Game, voters: list[str]) -> str | None:
    """A tie is settled by lot."""
    tally = Counter(vote for voter in voters if (vote := game["ballots"][voter]))
    leaders = [name for name, votes in tally.items() if votes == max(tally.values())]
    return random.Random(f"{game['seed']} {len(game['messages'])}").choice(leaders) if leaders else None


def _remove(game: Game, name: str | None, secrets: list[Message], news: str) -> dict[str, Any]:
    alive = [other for other in game["alive"] if other != name]
    wolves = sum(game["roles"][other] == "wolf" for other in alive)
    status = "village won" if not wolves else "wolves won" if 2 * wolves >= len(alive) else "playing"
    messages = [*secrets, hub(game).broadcast(MODERATOR, news)]
    return {"alive": alive, "messages": messages, "ballots": Overwrite({}), "status": status}
