"""77 intents of a bank's customers: KIT_DATA=FOLDER kit compile evals/banking77.py

Reads FOLDER/banking77/{train,val,test}.csv, with the columns text and category, and the list in categories.json.
KIT_BANKING77 names another subfolder, such as a draw with ten rows a label.

The data is BANKING77, github.com/PolyAI-LDN/task-specific-datasets, CC BY 4.0, by Iñigo Casanueva, Tadas Temčinas,
Daniela Gerz, Matthew Henderson and Ivan Vulić, "Efficient Intent Detection with Dual Sentence Encoders", 2020,
arXiv:2003.04807.
"""

import json
import os

import dspy

import kit
from evals.public import data_file, splits
from graphs.classify import build

FOLDER = os.environ.get("KIT_BANKING77", "banking77")


def read(split: str) -> list[dspy.Example]:
    rows = kit.examples(data_file(f"{FOLDER}/{split}.csv"), inputs="text")
    # A label that has the name of the predictor's output can serve as a demo.
    return kit.examples(({"text": row.text, "intent": row.category} for row in rows), inputs="text")


graph = build(json.loads(data_file(f"{FOLDER}/categories.json").read_bytes()))
task = kit.Task(graph=graph, metric=kit.graders.exact_match("intent"), lm="local", **splits(read))
