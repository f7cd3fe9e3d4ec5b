"""Werewolf for six. Players speak in turn, vote in parallel, and see only what the hub addressed to them.

START -> deal -> whisper => night_vote -> dawn -> discuss => day_vote -> dusk -> END
                    ^-----------------------------------------------------'  (until a side wins, or the day cap)
"""

from collections.abc import Callable, Mapping
from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Send

from programs.hub import Message
from programs.werewolf import GOALS, Player, Seat, or_pass
from programs.werewolf_rules import PACK, Game, dawn, deal, dusk, hub, living, seat


def build(players: Mapping[str, Any], checkpointer: Any = None) -> CompiledStateGraph:
    """`players` maps each role to something with `speak(seat)` and `vote(seat)`."""

    def take_turns(game: Game, names: list[str], send: Callable[[str, str], Message]) -> Game:
        said: list[Message] = []
        for name in names:
            if text := or_pass(players[game["roles"][name]].speak, seat(game, name, said)):
                said.append(send(name, text))
        return {"messages": said}

    def whisper(game: Game) -> Game:
        return take_turns(game, living(game, "wolf"), lambda name, text: hub(game).post(name, PACK, text))

    def discuss(game: Game) -> Game:
        return take_turns(game, game["alive"], hub(game).broadcast)

    def vote(state: Seat) -> Game:
        choice = or_pass(players[state["role"]].vote, state)
        return {"ballots": {state["name"]: choice if choice in state["choices"] else None}}

    def poll(node: str, *roles: str) -> Callable[[Game], list[Send]]:
        return lambda game: [Send(node, seat(game, name)) for name in living(game, *roles)]

    builder: Any = StateGraph(Game)
    builder.add_sequence([deal, whisper])
    builder.add_sequence([("night_vote", vote), dawn])
    builder.add_node(discuss)
    builder.add_sequence([("day_vote", vote), dusk])
    builder.add_edge(START, "deal")
    builder.add_conditional_edges("whisper", poll("night_vote", "wolf", "seer"), ["night_vote"])
    builder.add_conditional_edges("dawn", lambda game: game["status"] == "playing", {True: "discuss", False: END})
    builder.add_conditional_edges("discuss", poll("day_vote", *GOALS), ["day_vote"])
    builder.add_conditional_edges("dusk", lambda game: game["status"] == "playing", {True: "whisper", False: END})
    return builder.compile(checkpointer=checkpointer)


graph = build({role: Player(role) for role in GOALS})
