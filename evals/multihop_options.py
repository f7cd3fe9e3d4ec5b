"""The shape of the multi-hop graph, raced together with its prompts: kit compile evals/multihop_options.py

It starts from the simplest graph, which searches once for one passage and answers.
"""

from typing import Any

import kit
from evals import multihop
from graphs.multihop import build
from programs.search import Search

checkpointer = kit.checkpointer(".kit/threads.db")


def graph(hops: int = 1, passages: int = 1, review: bool = False) -> Any:
    find = Search(lambda: multihop.encyclopedia.passages, results=passages)
    return build(find, hops=hops, review=review, checkpointer=checkpointer)


task = kit.Task(
    graph=graph,
    space={"hops": [1, 2], "passages": [1, 2], "review": [False, True]},
    optimizer=kit.Race(multihop.metric, rows=100),  # Half of the default, since the local model is slow.
    metric=multihop.metric,
    train=multihop.task.train,
    val=multihop.task.val,
    test=multihop.task.test,
    lm=kit.lm("local", max_tokens=24),
)
