"""The shape of the multi-hop graph, raced together with its prompts: kit compile evals/multihop_options.py

It starts from the simplest graph, which searches once for one passage and answers.
"""

from typing import Any

import kit
from evals.encyclopedia import generate
from evals.multihop import TEST, TRAIN, VAL, metric
from evals.splits import cut
from graphs.multihop import build
from programs.search import Search

checkpointer = kit.checkpointer(".kit/threads.db")


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    book = generate(TRAIN + VAL + test, seed)

    def graph(hops: int = 1, passages: int = 1, review: bool = False) -> Any:
        find = Search(lambda: book.passages, results=passages)
        return build(find, hops=hops, review=review, checkpointer=checkpointer)

    return cut(kit.examples(book.questions, inputs="question"), TRAIN, VAL) | {"graph": graph}


task = kit.Task(
    space={"hops": [1, 2], "passages": [1, 2], "review": [False, True]},
    optimizer=kit.Race(metric, rows=100),  # Half of the default, since the local model is slow.
    metric=metric,
    lm=kit.lm("local", max_tokens=24),
    **sample(),
)
