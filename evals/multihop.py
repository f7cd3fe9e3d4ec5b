"""Questions about a made-up encyclopedia, most of which take two searches: kit compile evals/multihop.py

Only questions and final answers are labelled. Compiling finds the examples for the query step by itself.
"""

from typing import Any

import dspy

import kit
from evals.encyclopedia import generate
from evals.splits import cut
from graphs.multihop import build
from programs.multihop import is_good_query
from programs.search import Search

TRAIN, VAL, TEST = 36, 24, 36

encyclopedia = generate(companies=TRAIN + VAL + TEST)
rows = kit.examples(encyclopedia.questions, inputs="question")
graph = build(
    Search(lambda: encyclopedia.passages), hops=2, best_of=1, checkpointer=kit.checkpointer(".kit/threads.db")
)
exact_match = kit.graders.exact_match("answer")


def metric(example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
    """Exact match. A run that is to become a demo comes with its trace, and must also have asked good queries."""
    queries = [outputs["name"] for _, _, outputs in trace or [] if "name" in outputs]
    return exact_match(example, prediction) and all(is_good_query(example.question, query) for query in queries)


def sample(seed: int, test: int = TEST) -> dict[str, Any]:
    """Another encyclopedia, with its questions and a graph that searches it."""
    book = generate(TRAIN + VAL + test, seed)
    splits = cut(kit.examples(book.questions, inputs="question"), TRAIN, VAL)
    return splits | {"graph": build(Search(lambda: book.passages))}


# A report puts each failed row down to the first step whose check fails.
checks = {
    "write_query": lambda example, step: is_good_query(example.question, step.update["query"]),
    "search_again": lambda example, step: example.answer in step.update["context"],
    "answer": lambda example, step: exact_match(example, step.update),
}

task = kit.Task(
    graph=graph, metric=metric, checks=checks, train=rows[:TRAIN], val=rows[TRAIN:-TEST], test=rows[-TEST:], lm="local"
)
