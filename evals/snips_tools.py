"""The assistant with seven tools and requests that people wrote: KIT_DATA=FOLDER kit compile evals/snips_tools.py

Reads FOLDER/snips-tools/{train,val,test}.jsonl, with text, tool and args, and each tool's arguments from tools.json.
The score is for the whole call. The report's part `tool` is for the choice of tool alone.

The data is the SNIPS 2017 custom-intent benchmark, with each intent as a tool and its slots as the arguments. It is
credited in evals/snips.py.
"""

import json
import re

import dspy
from langchain_core.tools import StructuredTool

import kit
from evals.public import data_file, splits
from graphs.assistant import build


def read(split: str) -> list[dspy.Example]:
    return kit.examples(data_file(f"snips-tools/{split}.jsonl"), inputs="text")


def as_tool(name: str, arguments: list[str]) -> StructuredTool:
    schema = {"type": "object", "properties": {argument: {"type": "string"} for argument in arguments}}
    words = " ".join(re.findall("[A-Z][a-z]*", name)).capitalize()
    return StructuredTool(
        name=name, description=f"{words}.", args_schema=schema, func=lambda **_: "Done.", return_direct=True
    )


tools = [as_tool(*each) for each in json.loads(data_file("snips-tools/tools.json").read_bytes()).items()]
graph = build(kit.chat_model("local"), tools)
metric = kit.graders.tool_calls("tool", args="args")
task = kit.Task(graph=graph, metric=metric, real_tools=[tool.name for tool in tools], **splits(read))
