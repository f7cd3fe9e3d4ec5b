"""Tidy a request and name its intent. `graph` knows the seven intents of the SNIPS voice assistant.

START -> tidy -> classify -> END
"""

from collections.abc import Sequence
from typing import TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit
from programs.classify import classifier

SNIPS_INTENTS = [
    "AddToPlaylist",
    "BookRestaurant",
    "GetWeather",
    "PlayMusic",
    "RateBook",
    "SearchCreativeWork",
    "SearchScreeningEvent",
]


class State(TypedDict, total=False):
    text: str
    intent: str


def tidy(state: State) -> State:
    return {"text": " ".join(state["text"].split())}


def build(intents: Sequence[str]) -> CompiledStateGraph:
    builder = StateGraph(State)
    builder.add_node("tidy", tidy)
    builder.add_node("classify", kit.node(classifier(intents)))
    builder.add_edge(START, "tidy")
    builder.add_edge("tidy", "classify")
    builder.add_edge("classify", END)
    return builder.compile()


graph = build(SNIPS_INTENTS)
