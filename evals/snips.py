"""Seven intents of a voice assistant: KIT_DATA=FOLDER kit compile evals/snips.py

Reads FOLDER/snips/{train,val,test}.csv, with the columns text and intent.

The data is the SNIPS 2017 custom-intent benchmark, github.com/sonos/nlu-benchmark, CC0 1.0, made by the Snips team
with crowd workers. Publications must cite Alice Coucke and colleagues, "Snips Voice Platform: an embedded Spoken
Language Understanding system for private-by-design voice interfaces", 2018, arXiv:1805.10190.
"""

import dspy

import kit
from evals.public import data_file, splits
from graphs.classify import graph


def read(split: str) -> list[dspy.Example]:
    return kit.examples(data_file(f"snips/{split}.csv"), inputs="text")


task = kit.Task(graph=graph, metric=kit.graders.exact_match("intent"), lm="local", **splits(read))
