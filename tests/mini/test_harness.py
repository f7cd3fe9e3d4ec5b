import random
from itertools import count

import pytest

from kit.mini.harness import Budget, is_stuck, run
from kit.mini.heartbeat import LONG_CACHE, NO_CACHE, SHORT_CACHE, Heartbeat
from kit.mini.histories import Condensation, EventLog, Tree


def divide(a, b):
    return a / b


def calling(name, arguments):
    def model(messages, tools):
        call = {"id": "1", "name": name, "args": arguments()}
        return {"role": "assistant", "content": "", "tool_calls": [call], "tokens": 10}

    return model


@pytest.mark.parametrize(
    ("name", "args", "result"),
    [
        ("divide", {"a": 6, "b": 3}, "2.0"),
        ("divide", {"a": 1, "b": 0}, "ZeroDivisionError"),
        ("divide", {"a": 1}, "TypeError"),
        ("add", {}, "Choose from: divide"),
    ],
)
def test_the_model_reads_results_and_failures(name, args, result):
    def model(messages, tools):
        if messages[-1]["role"] == "tool":
            return {"role": "assistant", "content": messages[-1]["content"]}
        return calling(name, lambda: args)(messages, tools)

    outcome = run(model, [divide], "Go.")
    assert (outcome.status, outcome.calls) == ("done", 2)
    assert result in outcome.answer


@pytest.mark.parametrize(("budget", "calls"), [(Budget(calls=4), 4), (Budget(tokens=25), 3), (Budget(calls=0), 0)])
def test_the_budget_ends_the_loop(budget, calls):
    numbers = count()
    outcome = run(calling("divide", lambda: {"a": next(numbers), "b": 1}), [divide], "Go.", budget)
    assert (outcome.status, outcome.calls, outcome.tokens) == ("budget", calls, 10 * calls)


def test_repeating_is_stuck_even_when_the_history_forgets():
    log = EventLog(lambda old: "forgotten", limit=4)
    outcome = run(calling("divide", lambda: {"a": 1, "b": 0}), [divide], "Go.", history=log)
    assert (outcome.status, outcome.calls) == ("stuck", 3)
    assert any(isinstance(event, Condensation) for event in log.events)


def test_a_poll_that_moves_is_not_stuck():
    ticks = count()
    assert run(calling("<lambda>", dict), [lambda: next(ticks)], "Wait.").status == "budget"


@pytest.mark.parametrize(
    ("turns", "stuck"),
    [("", False), ("aa", False), ("xaaa", True), ("ababa", False), ("ababab", True), ("aaab", False)],
)
def test_cycles(turns, stuck):
    assert is_stuck(turns) is stuck


@pytest.mark.parametrize("seed", range(20))
def test_an_event_log_stays_short_and_whole_and_can_be_rebuilt(seed):
    rng = random.Random(seed)
    log = EventLog(lambda old: f"{len(old)} messages", limit=rng.randint(6, 12))
    follower = EventLog(pytest.fail)
    log.subscribe(follower.record)
    said = [{"role": "user", "content": "task"}]
    for turn in range(30):
        said += [{"role": "assistant", "content": turn}, *[{"role": "tool", "content": turn}] * rng.randint(0, 3)]
    for message in said:
        log.append(message)
        view = log.view()
        assert (view[0], view[-1], follower.view()) == (said[0], message, view)
        assert len(view) <= log.limit
        assert all({"role": "assistant", "content": m["content"]} in view for m in view if m["role"] == "tool")
    assert [event for event in log.events if not isinstance(event, Condensation)] == said


def test_a_tree_leaves_a_dead_end_and_can_return_to_it():
    tree = Tree()
    for text in ("task", "wrong", "worse"):
        tree.append({"content": text})
    tree.branch(0)
    tree.append({"content": "right"})
    assert [message["content"] for message in tree.view()] == ["task", "right"]
    assert tree.leaves() == [2, 3]
    tree.branch(2)
    assert [message["content"] for message in tree.view()] == ["task", "wrong", "worse"]
    with pytest.raises(IndexError):
        tree.branch(-1)


@pytest.mark.parametrize("caching", [NO_CACHE, SHORT_CACHE, LONG_CACHE])
@pytest.mark.parametrize("minutes", [4, 5, 7, 30, 60, 700])
def test_a_month_of_heartbeats_costs_what_a_provider_would_bill_call_by_call(minutes, caching):
    bill, expires = 0, 0
    for now in range(0, 30 * 24 * 60, minutes):
        bill += 1000 * (caching.read if now < expires else caching.write) + 100 + 10 * 10
        expires = now + caching.minutes
    beat = Heartbeat(minutes, prefix_tokens=1000, fresh_tokens=100, output_tokens=10, price=(1e6, 1e7))
    assert beat.monthly_dollars(caching) == pytest.approx(bill)


@pytest.mark.parametrize(("minutes", "best"), [(4, SHORT_CACHE), (5, LONG_CACHE), (55, LONG_CACHE), (60, NO_CACHE)])
def test_a_cache_pays_only_if_it_outlives_the_interval(minutes, best):
    assert min([NO_CACHE, SHORT_CACHE, LONG_CACHE], key=Heartbeat(minutes).monthly_dollars) == best
