import dspy
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from graphs.heartbeat import BUDGET_SPENT, build
from kit.testing import scripted_lm
from programs.heartbeat import post


def assistant(*events, **options):
    """Returns a function that wakes it, always on one thread, and the list of what it told its owner."""
    store, told = InMemoryStore(), []
    for event in events:
        post(store, "me", event)
    graph = build(lambda text: told.append(text), store, checkpointer=InMemorySaver(), **options)

    def wake(reply):
        with dspy.context(lm=scripted_lm(reply)):
            return graph.invoke({}, {"configurable": {"thread_id": "1"}})["status"]

    return wake, told


def test_an_event_that_waited_for_the_next_day_is_told_once():
    day = ["monday"]
    wake, told = assistant("One failed.", "Two failed.", daily_calls=1, today=lambda: day[0])
    assert [wake({"action": "notify"}) for _ in range(2)] == ["notified", BUDGET_SPENT]
    day[0] = "tuesday"
    assert [wake({"action": "notify"}) for _ in range(2)] == ["notified", "nothing new"]
    assert told == ["One failed.", "Two failed."]


@pytest.mark.parametrize(("reply", "status", "times"), [("???", "notified", 1), ({"action": "sleep"}, "slept", 0)])
def test_only_a_decision_to_sleep_keeps_an_event_from_the_owner(reply, status, times):
    wake, told = assistant("The backup failed.")
    assert ([wake(reply), wake(reply)], told) == ([status, "nothing new"], ["The backup failed."] * times)


def test_any_text_names_an_owner_with_an_inbox_of_their_own():
    owners = ["ops@example.com", "ops@example", "ops%", "OPS%", ""]
    store, told = InMemoryStore(), []
    for owner in owners:
        post(store, owner, f"The job of {owner} failed.")
    graph = build(lambda text: told.append(text), store, checkpointer=InMemorySaver())
    with dspy.context(lm=scripted_lm({"action": "notify"})):
        for number, owner in enumerate(reversed(owners)):
            graph.invoke({"owner": owner}, {"configurable": {"thread_id": str(number)}})
    assert told == [f"The job of {owner} failed." for owner in reversed(owners)]
