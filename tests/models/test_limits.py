"""Caps on requests and tokens a minute, and the time and price that a call is counted with."""

import asyncio
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import context
from kit.models import limits
from kit.models.limits import Limiter, Limits, Reservation, set_limits
from kit.models.meter import meter
from kit.models.prices import cost
from kit.models.replay import replayable
from kit.testing import scripted_lm
from tests.providers import Providers


@pytest.fixture(autouse=True)
def no_caps(monkeypatch):
    monkeypatch.setattr(limits, "_stated", {})
    monkeypatch.setattr(limits, "_limiters", {})


def sent(caps, count, seed):
    """The time and tokens of requests that go as soon as they may, on a simulated clock."""
    limiter, rng, now, log = Limiter(caps), random.Random(seed), 0.0, []
    for _ in range(count):
        tokens = rng.randint(100, 500)
        while not isinstance(turn := limiter.reserve(now, 4 * tokens), Reservation):
            now += turn + 1e-6
        limiter.settle(turn, tokens, 20)
        log.append((now, tokens + 20))
    return log


@given(st.integers(5, 60), st.integers(0, 99))
def test_no_minute_holds_more_requests_than_the_cap_and_little_is_wasted(rpm, seed):
    times = [now for now, _ in sent(Limits(rpm=rpm), 3 * rpm + 1, seed)]
    assert all(later - earlier >= 60 for earlier, later in zip(times, times[rpm:], strict=False))
    assert times[-1] < 180 / 0.98


@pytest.mark.parametrize("seed", range(3))
def test_no_minute_holds_more_tokens_than_the_cap_and_little_is_wasted(seed):
    log = sent(Limits(tpm=10_000), 200, seed)
    minutes = [sum(tokens for now, tokens in log if start <= now < start + 60) for start, _ in log]
    assert max(minutes) <= 10_000 and sum(tokens for _, tokens in log) > 0.95 * 10_000 * log[-1][0] / 60


def test_a_request_larger_than_the_cap_still_goes():
    assert len(sent(Limits(tpm=50), 3, 0)) == 3


def awaited(lm):
    return lambda text: asyncio.run(lm.acall(text))


ASKS = {
    "dspy": lambda server: kit.lm(server.lm("openai"), rpm=600),
    "dspy, async": lambda server: awaited(kit.lm(server.lm("openai"), rpm=600)),
    "made by the kit": lambda server: kit.chat_model(server.lm("openai"), rpm=600).invoke,
    "wrapped": lambda server: kit.chat_model(server.chat("openai"), rpm=600).invoke,
    "wrapped for DSPy": lambda server: kit.lm(server.chat("openai"), rpm=600),
    "by name": lambda server: set_limits("gpt-4o-mini", rpm=600) or server.chat("openai").invoke,
}


@pytest.mark.parametrize("kind", ASKS)
def test_a_cap_holds_for_each_kind_of_model_and_counts_a_request_once(kind):
    with Providers("yes") as server:
        ask, started = ASKS[kind](server), time.monotonic()
        with meter():
            for number in range(5):
                ask(str(number))
    [limiter] = limits._limiters.values()
    assert server.requests[-1].time - started >= 0.39 and len(limiter._sent) == 5


def test_a_cap_leaves_other_models_and_replays_alone():
    set_limits("slow", rpm=1)
    slow, other = scripted_lm("a", name="slow", cache=True), scripted_lm("b", name="other")
    assert [slow("x"), slow("x"), other("x"), other("y")] == [["a"], ["a"], ["b"], ["b"]]
    assert [len(limiter._sent) for limiter in limits._limiters.values()] == [1]


@pytest.mark.parametrize("cap", [0, -1, "60", True, float("nan")])
def test_a_bad_cap_is_refused(cap):
    with pytest.raises(kit.KitError, match=r"`tpm`.*above zero"):
        kit.lm("openai/gpt-4o-mini", tpm=cap)


@pytest.mark.parametrize("library", ["dspy", "langchain"])
def test_a_replayed_call_keeps_its_time_and_is_spent_once(library):
    with Providers("a", delay=0.05) as server, meter(once_each=True) as once, meter(keep_calls=True) as reading:
        ask = server.lm("openai", temperature=0) if library == "dspy" else server.chat("openai", temperature=0).invoke
        with replayable():
            ask("x"), ask("x")
    first, again = reading.calls
    assert again.replayed and again.model_seconds == first.model_seconds >= 0.05 and once.usage.total.calls == 1


def test_a_reply_stored_without_its_time_is_sent_again_only_where_time_is_the_cost(monkeypatch):
    from kit.models import cache

    lm, put = scripted_lm("a", cache=True), cache.put
    with monkeypatch.context() as patch:
        patch.setattr(cache, "put", lambda request, record: put(request, record | {"model_seconds": None}))
        lm("x")
    lm("x")
    assert len(lm.prompts) == 1
    with context.using(needs_seconds=True):
        lm("x"), lm("x")
    assert len(lm.prompts) == 2


def test_cached_input_is_charged_at_its_own_price():
    assert cost((10, 30, 1), 1_000_000, 0, cached=900_000) == pytest.approx(1.9)
    assert cost((10, 30), 1_000_000, 0, cached=900_000) == 10
