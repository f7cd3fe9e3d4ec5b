import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import dspy
import pytest

import kit
from evals.versus import durable, harness, multihop, simulated, tickets, tracing, werewolf
from evals.versus.__main__ import PAIRS, main
from evals.versus.pairs import Check, Pair, Side, compare, difference, lines_of_code
from kit.mini import conversation, optimizers, signatures
from kit.mini import durable as mini_durable
from kit.mini import harness as mini_harness
from kit.mini import tracing as mini_tracing
from kit.mini.checkpoints import SqliteSaver
from kit.models.short import ShortAdapter
from kit.testing import ModelServer, scripted_lm

IDLE = Side(["kit.mini.agent"], "import kit.mini.agent", lambda folder: nullcontext(range))


@pytest.fixture(autouse=True)
def simulated_model(monkeypatch):
    monkeypatch.setattr(tickets, "RANDOM_GRAPHS", 5)
    with dspy.context(lm=scripted_lm(simulated.reply, name="simulated")):
        yield


def failures(pair):
    rows = [row for row in compare(pair) if row.agrees is not None]
    assert rows
    return {row.compared: row.detail for row in rows if not row.agrees}


def pair_of(checks):
    return Pair("Toy", checks, IDLE, IDLE, "A step", "Nothing")


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_both_sides_agree_and_can_be_measured(pair, tmp_path):
    assert failures(pair) == {}
    for side in pair.mini, pair.real:
        with side.work(tmp_path) as work:
            work(5)
    assert 0 < lines_of_code(pair.mini.modules) < 600


def test_the_three_ways_agree_in_the_format_of_small_models():
    lm = scripted_lm(lambda prompt: json.dumps({"name": f"Ann {len(prompt.text)}", "answer": multihop.TRAIN[0].answer}))
    with dspy.context(lm=kit.lm(lm, adapter=ShortAdapter())):
        assert failures(multihop.PAIR) == {}
    assert any(
        len(prompt.messages) > 2 and prompt.messages[1]["content"].startswith("context: ") for prompt in lm.prompts
    )


def test_a_served_model_is_paid_once_for_all_three_ways(capsys):
    with ModelServer(simulated.reply) as server:
        assert main(["--lm", f"small@{server.url}"], [replace(multihop.PAIR, mini=IDLE, real=IDLE)]) == 0
    assert "small" in capsys.readouterr().out
    assert len(server.prompts) == len({prompt.text for prompt in server.prompts}) > 0


def test_the_tracers_agree_on_replies_from_the_cache():
    with dspy.context(lm=scripted_lm(simulated.reply, name="cached", cache=True)):
        assert failures(tracing.PAIR) == failures(tracing.PAIR) == {}


def test_the_tickets_reach_every_exit_through_a_crash_a_pause_and_a_fork():
    _, real = tickets.desks(Path())
    reasons = ["urgent", "unreadable reply", "same objection twice", "too many drafts", "cost cap"]
    statuses = {"running", "sent", "not sent: rejected", *(f"escalated: {reason}" for reason in reasons)}
    assert {values["status"] for _, values, _, _ in real.stops} == statuses
    stops = {(act, waiting) for act, _, waiting, _ in real.stops}
    assert {("the policies vanish", ("fetch_policy",)), ("forked before the first draft", ("send",))} <= stops
    assert "Edited by a person." in real.sent


@pytest.mark.parametrize(("honours_keys", "delivered"), [(True, 1), (False, 2)])
def test_the_durable_story_is_the_one_claimed(honours_keys, delivered):
    world = durable.World([ConnectionError], honours_keys)
    told = durable.story(durable._on_langgraph, world, Path("story.db"))
    assert (told["calls"], told["delivered"]) == (["plan", "search", "search", "send", "send"], delivered)


def newest(self, thread, checkpoint_id=None):
    return next(self.history(thread), None)


@pytest.mark.parametrize(
    ("pair", "owner", "name", "fault", "claim"),
    [
        (multihop.PAIR, signatures.Adapter, "partial_demo", "An example.\n\n", "byte-identical"),
        (multihop.PAIR, optimizers, "_collect", lambda *_: None, "same demos"),
        (tickets.PAIR, SqliteSaver, "get", newest, "same path"),
        (durable.PAIR, mini_durable, "idempotency_key", lambda keys=iter(range(99)): next(keys), "same repeats"),  # noqa: B008
        (tracing.PAIR, mini_tracing, "START", "search", "Same tree"),
        (harness.PAIR, mini_harness, "REPEATS", 2, "Stuck"),
        (werewolf.PAIR, conversation.Hub, "leave", lambda *_: None, "same deliveries"),
    ],
    ids=lambda value: value.name if isinstance(value, Pair) else "",
)
def test_a_fault_in_a_mini_is_caught(monkeypatch, pair, owner, name, fault, claim):
    monkeypatch.setattr(owner, name, fault)
    assert any(claim in failed for failed in failures(pair))


def test_nothing_to_compare_and_an_error_are_not_agreement():
    def checks(folder):
        yield Check("Empty", [], [], "rows")
        raise ZeroDivisionError

    found = failures(pair_of(checks))
    assert list(found) == ["Empty", "Runs without an error"]
    assert "ZeroDivisionError" in found["Runs without an error"]


def test_a_difference_is_located():
    assert difference([1, {"a": [2, 3]}], [1, {"a": [2, 4]}]) == "At [1]['a'][1]:\n  mini: 3\n  real: 4"
    assert difference([1], [1, 2]).startswith("At the top")


@pytest.mark.parametrize(("theirs", "status"), [("a", 0), ("b", 1)])
def test_the_command_prints_and_logs_one_table_and_fails_on_a_disagreement(capsys, theirs, status):
    good = pair_of(lambda folder: [Check("Fine", [1], [1], "rows")])
    assert main([], [replace(good, checks=lambda folder: [Check("Claim", ["a"], [theirs], "rows")]), good]) == status
    printed = capsys.readouterr()
    assert f"{2 - status} of 2 checks agree. Model: simulated." in printed.out
    assert ("DIFFERENT" in printed.out, "real: 'b'" in printed.err) == (status, status)
    assert kit.tracking.read_artifact("versus", "versus.md") in printed.out
    assert len(json.loads(kit.tracking.read_artifact("versus", "versus.json"))["data"]) == 10


@pytest.mark.slow
def test_the_whole_command():
    assert main([]) == 0
