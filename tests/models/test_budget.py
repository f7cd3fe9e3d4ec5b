import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from dspy import lm15
from langchain_core.language_models import FakeListChatModel

from kit.errors import Halt, KitError
from kit.models.budget import Budget, BudgetExceeded
from kit.testing import scripted_chat_model, scripted_lm


def test_calls_are_capped_exactly_across_threads_and_libraries():
    lm, chat = scripted_lm("ok", delay=0.01), scripted_chat_model("ok", delay=0.01)
    with pytest.raises(BudgetExceeded, match="17 calls"), Budget(calls=17) as budget, ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda n: lm("hi") if n % 2 else chat.invoke("hi"), range(100)))
    assert len(lm.prompts) + len(chat.prompts) == budget.spent.calls == 17


def test_calls_are_capped_exactly_across_tasks():
    lm, chat = scripted_lm("ok", delay=0.01), scripted_chat_model("ok", delay=0.01)

    async def main():
        with Budget(calls=7):
            calls = [lm.acall("hi") if n % 2 else chat.ainvoke("hi") for n in range(30)]
            return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(result, Halt) for result in asyncio.run(main())) == 23
    assert len(lm.prompts) + len(chat.prompts) == 7


def test_a_cap_survives_except_exception_even_under_an_inner_budget():
    lm = scripted_lm("ok")
    with pytest.raises(BudgetExceeded, match="2 calls"), Budget(calls=2):
        for _ in range(5):
            with contextlib.suppress(Exception), Budget(calls=100):
                lm("hi")
    assert len(lm.prompts) == 2


def test_the_json_fallback_retries_and_candidates_each_take_a_call():
    unparseable = scripted_lm("nonsense")
    with pytest.raises(BudgetExceeded), Budget(calls=1), dspy.context(lm=unparseable):
        dspy.Predict("question -> answer")(question="?")
    busy = scripted_lm([lm15.RateLimitError("busy", retry_after=0)], num_retries=9)
    with pytest.raises(BudgetExceeded), Budget(calls=3):
        busy("hi")
    sampled = scripted_lm("ok")
    with pytest.raises(BudgetExceeded), Budget(calls=2) as budget:
        sampled("hi", n=5)
    assert [len(lm.prompts) for lm in (unparseable, busy, sampled)] == [1, 3, 2]
    assert budget.spent.calls == 2


def test_replayed_calls_are_free_and_spending_accumulates():
    lm, budget = scripted_lm("ok", cache=True), Budget(calls=2)
    for question in "aaba":
        with budget, budget:
            lm(question)
    assert (budget.spent.calls, budget.spent.replayed.calls) == (2, 2)
    assert budget.remaining() == {"calls": 0, "tokens": None, "dollars": None, "seconds": None}


@pytest.mark.parametrize("cap", [{"tokens": 5}, {"dollars": 0.0000045}])
def test_tokens_and_dollars_stop_the_next_call(cap):
    lm = scripted_lm("ok", price=(1, 1))
    with pytest.raises(BudgetExceeded), Budget(**cap):
        for _ in range(10):
            lm("hi")
    assert len(lm.prompts) == 3


def test_seconds_count_only_inside_the_block():
    lm, budget = scripted_lm("ok"), Budget(seconds=0.02)
    time.sleep(0.03)
    assert budget.remaining()["seconds"] == 0.02
    with pytest.raises(BudgetExceeded, match="seconds"), budget:
        time.sleep(0.03)
        lm("hi")


def test_a_dollar_cap_refuses_an_unknown_price_before_spending():
    lm, chat = scripted_lm("ok"), scripted_chat_model("ok")
    for call in (lm, chat.invoke):
        with pytest.raises(KitError, match="price of scripted") as refusal, Budget(dollars=1):
            call("hi")
        assert not isinstance(refusal.value, BudgetExceeded)
    assert lm.prompts == chat.prompts == []
    with Budget(dollars=0):
        assert scripted_lm("ok", price=(0, 0))("hi") == ["ok"]


def test_a_token_cap_stops_at_a_model_that_reports_no_tokens():
    silent = FakeListChatModel(responses=["ok"])
    with pytest.raises(KitError, match="reported no token counts"), Budget(tokens=1000) as budget:
        silent.invoke("one"), silent.invoke("two")
    assert (budget.spent.calls, budget.spent.tokens) == (1, None)


def test_raw_threads_are_covered_and_unrelated_work_is_not():
    lm, go, outcomes = scripted_lm("ok"), threading.Event(), {}

    def call(name, wait=None):
        wait and wait.wait()
        try:
            outcomes[name] = lm("hi")
        except Halt:
            outcomes[name] = "halted"

    pool = ThreadPoolExecutor(1)

    def unrelated():
        go.wait()
        pool.submit(call, "unrelated job").result()
        call("unrelated thread")

    later = threading.Event()
    outsider = threading.Thread(target=unrelated)
    outsider.start()
    with Budget(calls=0):
        pool.submit(call, "job").result()
        child = threading.Thread(target=call, args=["child"])
        survivor = threading.Thread(target=call, args=["survivor", later])
        child.start(), survivor.start(), go.set(), child.join(), outsider.join()
    later.set(), survivor.join(), pool.shutdown()
    assert {name for name, outcome in outcomes.items() if outcome == "halted"} == {"job", "child"}
    assert len(outcomes) == 5


def test_a_halt_inside_streamify_comes_out_as_the_error():
    async def main():
        with Budget(calls=0), dspy.context(lm=scripted_lm({"answer": "a"})):
            return [chunk async for chunk in dspy.streamify(dspy.Predict("question -> answer"))(question="?")]

    with pytest.raises(BudgetExceeded):
        asyncio.run(main())


@pytest.mark.parametrize("cap", [-1, "5", True, float("nan")])
def test_a_cap_must_be_a_number(cap):
    with pytest.raises(KitError, match="needs a number"):
        Budget(calls=cap)
