import asyncio
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.store.base import PutOp
from langgraph.store.sqlite import SqliteStore

import kit
from evals import memory as evaluation
from graphs.memory import build
from graphs.store import FileStore
from kit.runtime.exits import UNREADABLE
from kit.testing import scripted_lm
from programs.claims import Memory, consolidate

# Names that a careless namespace or a LIKE pattern would confuse.
PLAYERS = ["ann", "Ann", "an_", "ann.b", "public"]


def new_store(kind=SqliteStore):
    return kind(sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None))


def everything_in(store):
    return repr([item.value for item in store.search(("claims",), limit=10_000)])


def reader(prompt):
    text = prompt.inputs["text"]
    thing = re.search(r"the ((?:\w+ )??(?:key|bell|chest|crown|cup|lantern|map|ring|shield|sword))\b", text, re.I)[1]
    intent = "ask" if text.startswith("Where") else "forget" if text.startswith("Forget") else "tell"
    return {"intent": intent, "thing": thing, "place": re.search(r"in (the \w+)|$", text)[1] or ""}


def say(text, speaker="ann", today=5, reply=reader, **more):
    """Each line meets a new graph and a new store object, as it would in a new process."""
    with dspy.context(lm=scripted_lm(reply)):
        return build(FileStore("memory.db")).invoke({"speaker": speaker, "today": today, "text": text, **more})


def test_it_answers_where_a_thing_is_now_and_was_then():
    assert say("Where is the key?")["status"] == "unknown"
    assert say("The Key is in the Barn.")["status"] == "remembered"
    say("On day 2 the key was in the tower.", "bob", today=6)
    say("Yesterday the key was in the forge.", "bob", today=5)
    assert say("Where is the key?", today=7)["reply"] == "For the key on day 5, ann says the barn."
    assert [say(f"Where was the key on day {day}?")["places"] for day in (1, 3, 4)] == [[], ["tower"], ["forge"]]
    claim = Memory(FileStore("memory.db"), "ann").claims("key")[0]
    assert (claim.source, claim.event_day, claim.record_day, claim.scope) == ("bob", 2, 6, "public")


def test_a_conflict_is_kept_until_one_side_is_taken_back():
    say("The key is in the barn.")
    say("The key is in the tower.", "bob")
    answer = say("Where is the key?")
    assert (answer["status"], answer["places"]) == ("conflict", ["barn", "tower"])
    assert say("Forget the key.", "bob")["status"] == "forgotten"
    assert say("Where is the key?")["places"] == ["barn"]
    assert b"tower" not in Path("memory.db").read_bytes()


def test_a_private_claim_is_known_only_to_its_player_whatever_another_says():
    say("The key is in the barn.", private=True)
    assert say("Where is the key? I am ann.", "bob", private=True)["status"] == "unknown"
    assert say("Where is the key?")["places"] == ["barn"]


@pytest.mark.parametrize(
    ("text", "reply", "status"),
    [
        ("The key is in the barn.", "???", UNREADABLE),
        ("The key is in the barn.", {"intent": "tell", "thing": "key", "place": "bar"}, "not understood"),
        ("The key is in the barn.", {"intent": "tell", "thing": "", "place": "barn"}, "not understood"),
        ("Is the key in the barn?", reader, "unknown"),
        ("Where is the key?", {"intent": "forget", "thing": "key", "place": ""}, "not understood"),
        ("Don't forget the key.", {"intent": "forget", "thing": "key", "place": ""}, "not understood"),
        ("On day 9 the key was in the barn.", reader, "not understood"),
        ("On day 1 or day 2 the key was in the barn.", reader, "not understood"),
    ],
)
def test_what_was_not_clearly_said_is_not_remembered(text, reply, status):
    assert say(text, reply=reply)["status"] == status
    assert everything_in(FileStore("memory.db")) == "[]"


@pytest.mark.parametrize("wrong", [{"today": "Monday"}, {"speaker": None}, {"private": "no"}])
def test_a_malformed_line_is_an_error_that_names_the_field(wrong):
    with pytest.raises(kit.KitError, match=f"line's {next(iter(wrong))} must be"):
        say("The key is in the barn.", **wrong)


def test_the_graph_also_runs_async():
    line = {"speaker": "ann", "today": 1, "text": "The key is in the barn."}
    with dspy.context(lm=scripted_lm(reader)):
        asyncio.run(build(store := FileStore("memory.db")).ainvoke(line))
    assert len(asyncio.run(store.asearch(("claims",)))) == 1


player, thing = st.sampled_from(PLAYERS), st.sampled_from(["key", "key ring"])
tell = st.tuples(st.just("tell"), player, thing, st.integers(1, 4), st.booleans())
actions = st.lists(tell | tell | st.tuples(st.just("forget"), player, thing) | st.just(("tidy", "", "")), max_size=25)


@given(actions.filter(lambda steps: len(steps) > 3))
def test_any_history_gives_the_answers_of_a_plain_list_of_claims(steps):
    store, told, erased = new_store(), [], []
    for number, (action, who, what, *details) in enumerate(steps):
        if action == "tell":
            day, private = details
            Memory(store, who).remember(what, place := f"<{number}>", day, 10 + number, private=private)
            told.append((who, what, day, private, place))
        elif action == "forget":
            Memory(store, who).forget(what)
            erased += [claim[-1] for claim in told if claim[:2] == (who, what)]
        else:
            consolidate(store)
    assert not any(place in everything_in(store) for place in erased)
    for asker in PLAYERS:
        for asked in range(1, 5):
            known = [
                (day, place)
                for who, what, day, private, place in told
                if what == "key" and day <= asked and place not in erased and (who == asker or not private)
            ]
            expected = {place for day, place in known if day == max(known)[0]}
            assert {claim.place for claim in Memory(store, asker).where("key", asked)} == expected


class Interleaved(SqliteStore):
    """Runs `before` just ahead of the next write and `after` just behind it."""

    before = after = None

    def batch(self, ops):
        if self.before is None or not isinstance(ops[0], PutOp):
            return super().batch(ops)
        before, self.before = self.before, None
        before()
        results = super().batch(ops)
        self.after()
        return results


@pytest.mark.parametrize("dies", [False, True])
def test_what_is_forgotten_in_the_middle_of_a_consolidation_stays_forgotten(dies):
    store = new_store(Interleaved)
    ann, bob = Memory(store, "ann"), Memory(store, "bob")
    ann.remember("key", "barn", 2, 2)
    bob.remember("key", "tower", 1, 2)

    def written_back():
        assert "barn" in everything_in(store)
        assert [claim.place for claim in bob.claims("key")] == ["tower"]
        if dies:
            raise SystemExit

    store.before, store.after = lambda: ann.forget("key"), written_back
    if dies:
        with pytest.raises(SystemExit):
            consolidate(store)
    consolidate(store)
    assert "barn" not in everything_in(store)
    ann.remember("key", "barn", 2, 2)
    assert [claim.place for claim in bob.claims("key")] == ["tower", "barn"]


def test_consolidating_in_the_background_loses_and_revives_nothing():
    stop, ann, bob = threading.Event(), Memory(FileStore("m.db"), "ann"), Memory(FileStore("m.db"), "bob")

    def background():
        while not stop.wait(0.002):
            consolidate(FileStore("m.db"))

    with ThreadPoolExecutor() as pool:
        job = pool.submit(background)
        try:
            for day in range(12):
                bob.remember("key", "tower", day, day)
                ann.remember("key", "barn", day, day)
                ann.forget("key")
                assert [claim.place for claim in bob.claims("key")] == ["tower"] * (day + 1)
        finally:
            stop.set()
    job.result()
    assert b"barn" not in Path("m.db").read_bytes()


def test_consolidation_leaves_one_item_a_thing():
    memory = Memory(store := new_store(), "ann")
    claims = [memory.remember("key", "barn", day, day) for day in range(15)]
    consolidate(store)
    assert memory.claims("key") == claims and len(store.search(("claims",))) == 1


def test_a_newer_format_is_refused():
    (memory := Memory(store := new_store(), "ann")).remember("key", "barn", 1, 1)
    [item] = store.search(("claims",))
    store.put(item.namespace, item.key, item.value | {"version": 2})
    with pytest.raises(kit.KitError, match="version 2"):
        memory.claims("key")


def test_a_faultless_reader_passes_every_kind_of_scene_and_a_deaf_one_none():
    before = everything_in(evaluation.graph.store)
    for reply, score in [(reader, 1), ("???", 0)]:
        with dspy.context(lm=scripted_lm(reply)):
            report = kit.evaluate(evaluation.graph, evaluation.metric, evaluation.task.train[:6])
        assert (report.score, report.errors) == (score, 0)
    assert everything_in(evaluation.graph.store) == before
