from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.types import Command

import kit
from evals import agent
from graphs.agent import build
from kit.runtime.tools import ToolError
from kit.testing import scripted_lm
from programs.inventory import PLAYERS, TOOLS, World

THREAD = {"configurable": {"thread_id": "1"}}


def call(tool, /, **args):
    return {"calls": {"tool_calls": [{"name": tool, "args": args}]}}


GIVE, SUBMIT = call("transfer", count=2, item="gems", recipient="bard"), call("submit", answer="Done.")


def gems(world):
    return [world.holdings()[player, "gems"] for player in ("Monk", "Bard")]


@pytest.fixture
def world():
    return World("world.db")


@pytest.fixture
def play(world):
    graph = build(TOOLS, max_turns=4, checkpointer=kit.checkpointer("threads.db"))

    def run(replies, payload=None):
        with dspy.context(lm=scripted_lm(replies)):
            return graph.invoke(payload or {"request": "Give."}, THREAD, context={"sender": "Monk", "world": world})

    return run


def test_each_request_on_a_thread_starts_afresh_and_transfers_from_the_context_sender(play):
    for _ in range(3):
        state = play([GIVE, SUBMIT])
        assert (state["status"], state["answer"], len(state["steps"])) == ("done", "Done.", 2)
    assert gems(World("world.db")) == [4, 16]


def test_a_transfer_asked_for_again_in_a_later_turn_happens_once(play, world):
    first, again, _ = play([GIVE, GIVE, SUBMIT])["steps"]
    assert first == again and gems(world) == [8, 12]


@pytest.mark.parametrize(
    "change", [{"sender": "Smith"}, {"count": 11}, {"count": -2}, {"recipient": "Nobody"}, {"item": "hats"}]
)
def test_a_refused_transfer_moves_nothing(play, world, change):
    state = play([call("transfer", **GIVE["calls"]["tool_calls"][0]["args"] | change), SUBMIT])
    assert "error" in state["steps"][0]["result"]
    assert world.holdings() == World().holdings()


def test_a_retry_after_a_lost_reply_does_not_transfer_twice(play, world, monkeypatch):
    def lose_the_reply(*args):
        World.transfer(world, *args)
        raise ConnectionError("reset")

    with monkeypatch.context() as patch:
        patch.setattr(world, "transfer", lose_the_reply)
        (pause,) = play([GIVE])["__interrupt__"]
    assert (pause.value["kind"], gems(world)) == ("unknown_effect", [8, 12])
    state = play([SUBMIT], Command(resume={pause.id: {"retry": True}}))
    assert (state["steps"][0]["result"], gems(world)) == ("Sent 2 gems to Bard.", [8, 12])


def test_a_skill_is_named_in_the_prompt_and_read_only_when_loaded(play):
    seen = []
    play(lambda prompt: seen.append(prompt.text) or [call("load_skill", name="tolls"), SUBMIT][len(seen) - 1])
    assert [("Paying the toll" in text, "3 coins" in text) for text in seen] == [(True, False), (True, True)]


@pytest.mark.parametrize(
    ("replies", "status", "steps"),
    [
        ([call("inventory")], "stuck", 3),
        ([call("submit")], "stuck", 3),
        ([call("inventory"), GIVE], "out of turns", 4),
        ([{"calls": {"tool_calls": []}}], "no tool called", 0),
        (["???"], "unreadable reply", 0),
    ],
)
def test_each_way_to_be_stopped(play, replies, status, steps):
    state = play(replies)
    assert (state["status"], len(state["steps"]), state["answer"]) == (status, steps, "")


def test_a_budget_is_an_exit(play):
    with kit.Budget(calls=2):
        assert play([GIVE])["status"] == "over budget"


@given(st.lists(st.tuples(st.sampled_from("abcdef"), *[st.sampled_from([*PLAYERS[:3], "?"])] * 2, st.integers(1, 12))))
def test_no_sequence_of_transfers_makes_or_loses_an_item(transfers):
    world = World()
    for key, sender, recipient, count in transfers:
        with suppress(ToolError):
            world.transfer(key, sender, recipient, "gems", count)
    assert sum(world.holdings().values()) == sum(World().holdings().values())


def test_connections_that_race_with_one_key_transfer_once(world):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: World("world.db").transfer("key", "Monk", "Bard", "gems", 2), range(4)))
    assert gems(world) == [8, 12]


def test_a_rehearsal_leaves_a_saved_world_alone(world):
    with dspy.context(lm=scripted_lm([GIVE, SUBMIT])):
        state = kit.GraphProgram(agent.graph, context={"sender": "Monk", "world": world})(request="Give.")
    assert (state.steps[0]["result"], gems(world)) == ("Sent 2 gems to Bard.", [10, 10])


@pytest.mark.parametrize(("acts", "score"), [(True, 1), (False, 0)])
def test_the_grader_believes_the_database_and_not_the_agent(acts, score):
    row = agent.task.test[0]
    (_, count), (gained, _) = row.moved.items()
    recipient, item = gained.split("'s ")
    give = call("transfer", count=-count, item=item, recipient=recipient)
    with dspy.context(lm=scripted_lm([give] * acts + [SUBMIT])):
        report = kit.evaluate(agent.graph, agent.metric, [row, row], workers=1, **agent.task.options)
    assert (report.score, report.errors) == (score, 0)
    assert not list(Path().iterdir())
