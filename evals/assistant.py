"""A plain LangChain agent with four tools: kit compile evals/assistant.py

A row is right if the agent calls the right tool with the right arguments. The test's wordings are in no other split.
"""

from typing import Any

import kit
from evals.assistant_requests import splits
from graphs.assistant import build
from programs.assistant import TOOLS


def sample(seed: int = 0, test: int = 48) -> dict[str, Any]:
    return {name: kit.examples(rows, inputs="text") for name, rows in splits(seed, test).items()}


graph = build(kit.chat_model("local"), TOOLS)

task = kit.Task(
    graph=graph,
    metric=kit.graders.tool_calls("tool", args="args"),
    real_tools=["weather", "timer", "light"],
    stand_ins={"order": "Ordered."},
    **sample(),
)
