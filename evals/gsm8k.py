"""Grade-school word problems, with chain of thought: KIT_DATA=FOLDER kit compile evals/gsm8k.py

Reads FOLDER/gsm8k/{train,val,test}.jsonl, with question and answer: a worked solution, then #### and the number.

The data is GSM8K, github.com/openai/grade-school-math, MIT, © 2021 OpenAI, by Karl Cobbe, Vineet Kosaraju, Mohammad
Bavarian and colleagues, with contracted problem writers, "Training Verifiers to Solve Math Word Problems", 2021,
arXiv:2110.14168.
"""

import re

import dspy

import kit
from evals.public import data_file, splits
from graphs.one_step import build
from programs.arithmetic import Solve


def read(split: str) -> list[dspy.Example]:
    rows = kit.examples(data_file(f"gsm8k/{split}.jsonl"), inputs="question")
    return kit.examples(map(worked, rows), inputs="question")


def worked(row: dspy.Example) -> dict[str, str]:
    """Split the solution into the two fields of a demo, without its <<calculator notes>>."""
    steps, _, number = row.answer.rpartition("####")
    reasoning = " ".join(re.sub("<<.*?>>", "", steps).split())
    return {"question": row.question, "reasoning": reasoning, "answer": number.strip().replace(",", "")}


graph = build(dspy.ChainOfThought(Solve))
task = kit.Task(graph=graph, metric=kit.graders.numeric(), lm="local", **splits(read))
