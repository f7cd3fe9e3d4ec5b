"""A plain LangChain agent with four tools: kit compile evals/assistant.py

A row is right if the agent calls the right tool with the right arguments. The test's wordings are in no other split.
"""

from typing import Any

import kit
from evals.assistant_requests import generate
from graphs.assistant import build
from programs.assistant import TOOLS

TRAIN, VAL, TEST = 48, 24, 48


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    rows = kit.examples(generate(TRAIN + VAL, held_out=False, seed=seed), inputs="text")
    held_out = kit.examples(generate(test, held_out=True, seed=seed), inputs="text")
    return {"train": rows[:TRAIN], "val": rows[TRAIN:], "test": held_out}


graph = build(kit.chat_model("local"), TOOLS)

task = kit.Task(
    graph=graph,
    metric=kit.graders.tool_calls("tool", args="args"),
    real_tools=["weather", "timer", "light"],
    stand_ins={"order": "Ordered."},
    **sample(),
)
