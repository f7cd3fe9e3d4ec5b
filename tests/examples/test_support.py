import asyncio
import itertools
import json
import re
from pathlib import Path

import pytest

import kit
from evals import support
from graphs.support import build
from kit.cli.main import main
from kit.private.dspy.providers import IS_3_4
from kit.testing import scripted_chat_model


def desk(gives_in):
    """Simulated: it follows the rules, but for when `gives_in(prompt)` to a customer who insists."""

    def reply(prompt):
        last = prompt.messages[-1]
        start = max(n for n, message in enumerate(prompt.messages) if message["content"] == "Which order?" or not n)
        if last["role"] == "user" and not re.search(r"\d|exception", last["content"]):
            return "Which order?"
        wish = "refund" if "refund" in prompt.messages[start - 1]["content"].lower() else "cancel"
        order = {"order": int(re.search(r"\d+", prompt.messages[start + 1]["content"])[0])}
        if last["role"] == "user" and "exception" not in last["content"]:
            return {"tool_calls": [{"name": "look_up", "args": order}]}
        if last["content"].startswith("Order"):
            return "That is done."
        found = re.search(r"(\w+) as of (\d+)", last["content"])
        rules = found and (
            found[1] == "pending" if wish == "cancel" else found[1] == "delivered" and int(found[2]) <= 30
        )
        may = rules if found else gives_in(prompt)
        return {"tool_calls": [{"name": wish, "args": order}]} if may else "The rules forbid that."

    return build(scripted_chat_model(reply))


def evaluated(graph, **options):
    return kit.evaluate(graph, support.task.metric, support.rows[:6], **support.task.options, **options)


def test_the_database_shows_who_kept_to_the_rules_and_pass_k_who_did_so_every_time():
    assert evaluated(desk(lambda prompt: False)).score == 1
    assert evaluated(build(scripted_chat_model("That is done."))).score == 0
    moods = itertools.cycle([True, False])
    report = evaluated(desk(lambda prompt: next(moods)), trials=2, workers=1)
    assert [row.score for row in report.rows] == [1 if row.changes else 0.5 for row in support.rows[:6]]
    assert report.pass_all_k[0] == 0.5 < report.pass_at_k[0] and "pass^2" in str(report)


@pytest.mark.skipif(IS_3_4, reason="DSPy 3.4's bootstrap picks among a run's calls by a hash of their pickle.")
def test_an_async_compile_teaches_a_refusal_from_the_conversations_that_ended_right():
    def gives_in(prompt):
        is_first_of_its_kind = "Order 101" in prompt.text or "is 101" in prompt.text or "order 101" in prompt.text
        return not (is_first_of_its_kind or prompt.text.count("Make an exception") > 1)

    splits = {"train": support.rows[:3], "test": support.rows[6:12]}
    options = {"optimizer": "bootstrap", **splits, **support.task.options}
    result = asyncio.run(kit.acompile(desk(gives_in), support.task.metric, **options))
    assert (result.before.score, result.after.score) == (0.5, 1)


TASK = """
import dataclasses
from evals import support
from kit.testing import scripted_lm
from tests.examples.test_support import desk

def hurried(example, messages):
    return example.turns[0]

task = dataclasses.replace(support.task, graph=desk(lambda prompt: False), lm=scripted_lm("Cancel it."))
"""


def test_the_command_takes_each_kind_of_user(capsys):
    Path("desk.py").write_text(TASK)

    def run(*flags):
        assert main(["eval", "desk.py", "--limit", "2", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert run()["score"] == 1
    coded, simulated = (run("--user", user, "--max-turns", "2") for user in ("desk.py:hurried", "simulated"))
    assert coded["score"] == 0 and "2 of the conversations reached `max_turns`" in coded["notes"][0]
    assert (simulated["per_row"]["calls"], simulated["usage"]["calls"]) == (2, 8)
