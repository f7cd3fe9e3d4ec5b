"""Questions that need two Wikipedia paragraphs: KIT_DATA=FOLDER kit compile evals/hotpotqa.py

Reads FOLDER/hotpotqa/{train,val,test}.jsonl, with question and answer, and searches corpus.jsonl, with title and text.
Scores over a pooled corpus are not comparable with the published distractor or full-wiki settings.

The data is HotpotQA, github.com/hotpotqa/hotpot, CC BY-SA 4.0, by Zhilin Yang, Peng Qi, Saizheng Zhang, Yoshua Bengio,
William Cohen, Ruslan Salakhutdinov and Christopher D. Manning, with crowd workers, "HotpotQA: A Dataset for Diverse,
Explainable Multi-hop Question Answering", 2018, arXiv:1809.09600. The paragraphs are by Wikipedia's contributors.
"""

import dspy

import kit
from evals.public import data_file, splits
from graphs.multihop import build
from programs.search import Search

# A small model reads slowly, so it gets the opening of one paragraph a search. Raise both for a larger one.
PASSAGE_WORDS = 60
RESULTS = 1


def read(split: str) -> list[dspy.Example]:
    return kit.examples(data_file(f"hotpotqa/{split}.jsonl"), inputs="question")


def passages() -> dict[str, str]:
    rows = kit.examples(data_file("hotpotqa/corpus.jsonl"), inputs="title")
    return {row.title: " ".join(row.text.split()[:PASSAGE_WORDS]) for row in rows}


graph = build(Search(passages, RESULTS))
task = kit.Task(graph=graph, metric=kit.graders.exact_match(), lm="local", **splits(read))
