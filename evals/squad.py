"""Questions about one paragraph, scored by F1: KIT_DATA=FOLDER kit compile evals/squad.py

Reads FOLDER/squad/{train,val,test}.json, in SQuAD's own nested format.

The data is SQuAD 1.1 (2016), CC BY-SA 4.0, by Pranav Rajpurkar, Jian Zhang, Konstantin Lopyrev and Percy Liang, with
crowd workers. A small subset is xquad.en.json in github.com/google-deepmind/xquad, by Mikel Artetxe, Sebastian Ruder
and Dani Yogatama, arXiv:1910.11856. The paragraphs are by Wikipedia's contributors.
"""

import json

import dspy

import kit
from evals.public import data_file, splits
from graphs.one_step import build
from programs.multihop import Answer


def read(split: str) -> list[dspy.Example]:
    rows = (
        {
            "context": paragraph["context"],
            "question": item["question"],
            "answer": item["answers"][0]["text"],
            "accepted": [answer["text"] for answer in item["answers"]],
        }
        for article in json.loads(data_file(f"squad/{split}.json").read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for item in paragraph["qas"]
    )
    return kit.examples(rows, inputs=["context", "question"])


graph = build(dspy.Predict(Answer))
task = kit.Task(graph=graph, metric=kit.graders.f1("answer", expected="accepted"), lm="local", **splits(read))
