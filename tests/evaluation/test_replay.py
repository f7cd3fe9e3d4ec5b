from typing import TypedDict

import dspy
import pytest
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt

import kit
from kit.evaluation.replay import replay
from kit.runtime.threads import Threads
from kit.testing import scripted_lm


class State(TypedDict, total=False):
    ticket: str
    tier: str
    choice: str


class Desk:
    """A scripted model refunds every fourth ticket, or every one for a gold customer or when told to be generous."""

    def __init__(self):
        self.paid, self.store, asked = [], InMemoryStore(), []

        def reply(prompt):
            asked.append(None)
            refunds = "gold" in prompt.text or "generous" in prompt.text or len(asked) % 4 == 0
            return {"choice": "refund" if refunds else "ask"}

        self.lm = scripted_lm(reply, cache=True)
        choose = dspy.Predict("ticket, tier -> choice")
        pay = kit.tool(lambda: self.paid.append(1), name="pay", once=True, stand_in=lambda: None)

        def refund(state):
            self.store.put(("refunds",), "last", {"ticket": state["ticket"]})
            pay()

        builder = StateGraph(State).add_node("decide", lambda s: dict(choose(ticket=s["ticket"], tier=s["tier"])))
        builder.add_node(refund).add_node("ask", lambda state: {"tier": interrupt("Which tier?")})
        builder.add_edge(START, "decide").add_conditional_edges("decide", lambda state: state["choice"])
        self.threads = Threads(builder.compile(store=self.store))


@pytest.fixture
def desk():
    desk = Desk()
    with dspy.context(lm=desk.lm):
        desk.threads.run({"ticket": "late", "tier": "plain"}, "t")
        yield desk


def rates(result):
    return {action.name: (action.rate, action.changed_rate) for action in result.actions}


def test_trials_are_fresh_samples_and_a_rerun_is_free(desk):
    result = replay(desk.threads, "t", trials=8, workers=1)
    assert rates(result) == {
        "node decide": (1, None),
        "pause": (0.75, None),
        "node refund": (0.25, None),
        "tool pay": (0.25, None),
    }
    assert (result.usage.calls, replay(desk.threads, "t", trials=8, workers=1).usage.calls) == (8, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"state": {"tier": "gold"}},
        {"state": {"tier": "gold"}, "at": 0},
        {"instructions": {"decide": "Be generous."}},
        {"lm": scripted_lm({"choice": "refund"}, name="lavish")},
    ],
    ids=["input", "state", "instruction", "model"],
)
def test_a_change_is_compared_and_nothing_real_is_written(desk, change):
    before = list(desk.threads.saver.list(None))
    result = replay(desk.threads, "t", trials=12, workers=1, **change)
    [pay] = (action for action in result.actions if action.name == "tool pay")
    assert (pay.rate, pay.changed_rate, pay.verdict) == (0.25, 1, "more often")
    assert pay.interval[0] < 0.25 < pay.interval[1]
    assert (desk.paid, desk.store.search(("refunds",)), list(desk.threads.saver.list(None))) == ([], [], before)


def test_a_state_key_can_be_the_action_and_pauses_can_be_answered(desk):
    result = replay(desk.threads, "t", trials=4, workers=1, action="tier", on_interrupt=lambda request: "asked")
    assert rates(result) == {"tier = asked": (0.75, None), "tier = plain": (0.25, None)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"tier": "gold"}, "lm": "local"}, "at most one change"),
        ({"state": {"tyre": "gold"}}, "no key 'tyre'"),
        ({"instructions": {"refund": "Pay."}}, "Choose from: decide"),
        ({"at": 1, "lm": scripted_lm("", name="unused")}, "No model was called after"),
    ],
)
def test_a_change_that_would_do_nothing_is_refused(desk, options, message):
    with pytest.raises(kit.KitError, match=message):
        replay(desk.threads, "t", trials=2, **options)
