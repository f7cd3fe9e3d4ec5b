"""Short scenes in which players report, take back and ask where a thing is: kit eval evals/memory.py

A scene is played line by line to one character with an empty memory, which is consolidated after every line.
"""

import random
import sqlite3
from itertools import cycle, product
from typing import Any

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.store.base import BaseStore
from langgraph.store.sqlite import SqliteStore

import kit
from evals.splits import cut
from graphs.memory import State, build
from programs.claims import consolidate
from programs.memory import Line

TRAIN, VAL, TEST = 24, 18, 24
PLAYERS = ["mira", "oskar", "priya", "tomas"]
THINGS = [
    " ".join(words)
    for words in product(
        ["brass", "black", "green", "iron", "red", "silver", "white"],
        ["bell", "chest", "crown", "cup", "key", "lantern", "map", "ring", "shield", "sword"],
    )
]
PLACES = ["barn", "bakery", "cellar", "chapel", "forge", "garden", "harbour", "library", "stable", "tavern", "tower"]
REPORTS = ["On day {day} the {thing} was in the {place}.", "I saw the {thing} in the {place} on day {day}."]


def scene(number: int, thing: str) -> dict[str, Any]:
    """The six kinds in turn. Repeating the last place that was mentioned is right only in the first."""
    rng = random.Random(number)
    (one, other), (here, there) = rng.sample(PLAYERS, 2), rng.sample(PLACES, 2)
    early, late, today = sorted(rng.sample(range(1, 10), 3))

    def say(speaker: str, text: str, private: bool = False) -> Line:
        return Line(speaker=speaker, today=today, text=text, private=private)

    def report(speaker: str, place: str, day: int, private: bool = False) -> Line:
        return say(speaker, rng.choice(REPORTS).format(thing=thing, place=place, day=day), private)

    first, now = report(one, here, early), say(one, f"Where is the {thing} now?")
    then, take_back = say(one, f"Where was the {thing} on day {early}?"), say(other, f"Forget about the {thing}.")
    kind, lines, places = [
        ("superseded", [first, report(other, there, late), now], [there]),
        ("late report", [report(other, there, late), first, now], [there]),
        ("conflict", [first, report(other, there, early), now], [here, there]),
        ("then", [first, report(other, there, late), then], [here]),
        ("private", [first, report(other, there, late, private=True), now], [here]),
        ("forgotten", [first, report(other, there, late), take_back, now], [here]),
    ][number % 6]
    return {"kind": kind, "lines": lines, "places": sorted(places)}


class Scene(State, total=False):
    lines: list[Line]


def next_line(state: Scene) -> dict[str, Any]:
    if not state.get("lines"):
        raise kit.KitError("A scene needs `lines`. To say one line to the character, run graphs/memory.py:graph.")
    line, *rest = state["lines"]
    return {"private": False, **line, "lines": rest}


def tidy(state: Scene, store: BaseStore) -> None:
    consolidate(store)


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    right = prediction.places == example.places
    feedback = None if right else f"The answer is {' or '.join(example.places)}. It said: {prediction.reply}"
    return dspy.Prediction(score=right, feedback=feedback)


builder = StateGraph(Scene).add_node(next_line).add_node("character", build()).add_node("consolidate", tidy)
builder.add_edge(START, "next_line").add_edge("next_line", "character").add_edge("character", "consolidate")
builder.add_conditional_edges("consolidate", lambda state: bool(state["lines"]), {True: "next_line", False: END})
graph = builder.compile(store=SqliteStore(sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)))


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    things = cycle(random.Random(seed).sample(THINGS, TRAIN + VAL + TEST))
    numbers = range(6000 * seed, 6000 * seed + TRAIN + VAL + test)
    return cut(kit.examples([scene(number, next(things)) for number in numbers], inputs="lines"), TRAIN, VAL)


task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **sample())
