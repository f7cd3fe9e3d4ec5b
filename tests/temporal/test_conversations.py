"""Conversations on workers, against the same conversations run locally."""

import pytest

import kit
from kit.evaluation.conversations.transcript import as_text
from kit.temporal import Fleet

SHOP = """
from tests.evaluation.test_conversations import agent, by_function, copies_demos, shop_rows, shopper

def rows(items):
    more = ({"turns": [f"The {row.item}"], "goal": f"Price the {row.item}", **row} for row in shop_rows(items))
    return kit.examples(more, inputs="text")

task = kit.Task(
    graph=agent(copies_demos), metric=kit.graders.exact_match("messages", "answer"), real_tools=["price"], user=USER,
    train=rows("mug rug lamp"), val=rows("clock"), test=rows("kettle tent"), max_turns=3,
)
"""


@pytest.mark.parametrize(
    ("user", "optimizer"),
    [("'turns'", "race"), ("by_function", "bootstrap"), ("kit.simulated_user(scripted_lm(shopper))", "bootstrap")],
)
def test_a_compile_of_conversations_on_workers(server, write_task, user, optimizer):
    script, task = write_task(SHOP.replace("USER", user))
    server.serve_rows(script, task)

    def compiled():
        splits = {name: task.split(name) for name in ("train", "val", "test")}
        result = kit.compile(task.graph, task.metric, **splits, optimizer=optimizer, **task.options)
        said = [as_text(row.prediction.transcript) for row in result.after.rows]
        return result.before.score, result.after.score, result.after.per_row["calls"], said

    with Fleet(server.address, script, task):
        remote = compiled()
    assert remote == compiled() and remote[:3] == (0.5, 1, 3)
