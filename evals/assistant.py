"""A plain LangChain agent with four tools: kit compile evals/assistant.py

A row is right if the agent calls the right tool with the right arguments. The test's wordings are in no other split.
"""

import kit
from evals.assistant_requests import generate
from graphs.assistant import build
from programs.assistant import TOOLS

TRAIN, VAL, TEST = 48, 24, 48

rows = kit.examples(generate(TRAIN + VAL, held_out=False), inputs="text")
graph = build(kit.chat_model("local"), TOOLS)

task = kit.Task(
    graph=graph,
    metric=kit.graders.tool_calls("tool", args="args"),
    train=rows[:TRAIN],
    val=rows[TRAIN:],
    test=kit.examples(generate(TEST, held_out=True), inputs="text"),
    real_tools=["weather", "timer", "light"],
    stand_ins={"order": "Ordered."},
)
