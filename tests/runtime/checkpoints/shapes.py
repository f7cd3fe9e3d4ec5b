"""Small graphs and types that the tests share with the processes they start."""

import dataclasses
import enum
import operator
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field, field_validator

import kit

ROOT = Path(__file__).parents[3]


class State(TypedDict, total=False):
    messages: kit.Messages
    count: Annotated[int, operator.add]
    value: Any
    left: int


class Colour(enum.StrEnum):
    RED = "red"


class Animal(BaseModel):
    name: str = Field(alias="Name")

    @field_validator("name")
    @classmethod
    def decorate(cls, name):
        return f"{name}!"


class Dog(Animal):
    class Collar(BaseModel):
        size: tuple[int, int]

    collar: Collar


class Box[T](BaseModel):
    content: T


@dataclasses.dataclass(frozen=True)
class Walk:
    animal: Animal
    colour: Colour = Colour.RED


class Pair(NamedTuple):
    left: Any
    right: Any


def on(thread_id="t", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def chain(saver, *nodes, state=State, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(checkpointer=saver, **options)


def ask(state):
    return {"messages": [("user", str(interrupt("Well?")))]}


def talker(saver, text="x" * 1600):
    def speak(state):
        return {"messages": [("ai", f"{state['left']} {text}")], "left": state["left"] - 1}

    builder = StateGraph(State).add_node(speak).add_edge(START, "speak")
    return builder.add_conditional_edges("speak", lambda s: "speak" if s["left"] else END).compile(checkpointer=saver)


def texts(values):
    return [message.text for message in values["messages"]]


def python(code, *arguments, **environment):
    """Run code in a new process that has this module's names, and return what it prints."""
    script = f"from {__name__} import *\n{textwrap.dedent(code)}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
