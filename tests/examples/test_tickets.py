import json
from pathlib import Path
from typing import get_args

import dspy
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import kit
from evals import tickets
from graphs.tickets import build
from kit.testing import scripted_lm
from programs.ticket_rules import POLICIES, URGENT
from programs.tickets import Triage

THREAD = {"configurable": {"thread_id": "1"}}
TICKET = {"ticket": "I was charged twice."}


def desk_lm(*objections, category="billing", garbled=None):
    reviews = iter(objections)

    def reply(prompt):
        if garbled in prompt.output_fields:
            return "???"
        if "objection" in prompt.output_fields:
            return {"objection": next(reviews)}
        return {"category": category, "reply": f"{prompt.inputs.get('policy')} ({prompt.inputs.get('fault')})"}

    return scripted_lm(reply)


def desk(**options):
    outbox = []
    return build(lambda text: outbox.append(text) or text, checkpointer=InMemorySaver(), **options), outbox


@pytest.mark.parametrize(
    ("answer", "status", "sent"),
    [
        (True, "sent", [f"{POLICIES['billing']} (rude)"]),
        ({"args": {"text": "Edited."}}, "sent", ["Edited."]),
        ("Too curt.", "not sent: rejected", []),
    ],
)
def test_a_redraft_waits_for_a_person_and_is_sent_at_most_once(answer, status, sent):
    graph, outbox = desk()
    with dspy.context(lm=desk_lm("rude", "none")):
        (pause,) = graph.invoke(TICKET, THREAD)["__interrupt__"]
        assert not outbox
        for _ in range(2):
            state = graph.invoke(Command(resume={pause.id: answer}), THREAD)
    assert (state["status"], outbox) == (status, sent)
    assert sent in ([], [state["reply"]])


@pytest.mark.parametrize(
    ("lm", "reason", "reviews"),
    [
        (desk_lm(category=URGENT), "urgent", 0),
        (desk_lm("rude", "rude"), "same objection twice", 2),
        (desk_lm("rude", "wrong number", "policy missing"), "too many drafts", 3),
        *((desk_lm(garbled=field), "unreadable reply", 0) for field in ("category", "reply", "objection")),
    ],
)
def test_each_reason_to_escalate(lm, reason, reviews):
    graph, outbox = desk()
    with dspy.context(lm=lm):
        state = graph.invoke(TICKET, THREAD)
    assert (state["status"], len(state["objections"]), outbox) == (f"escalated: {reason}", reviews, [])


def test_a_third_draft_may_still_pass():
    with dspy.context(lm=desk_lm("rude", "wrong number", "none")):
        assert "__interrupt__" in desk()[0].invoke(TICKET, THREAD)


def test_the_cost_cap_stops_the_next_draft_and_each_ticket_starts_from_nothing():
    with dspy.context(lm=desk_lm("none")):
        one_draft = desk()[0].invoke(TICKET, THREAD)["spent"]["tokens"]
    graph, _ = desk(max_tokens=one_draft)
    with dspy.context(lm=desk_lm("rude", "rude")):
        for _ in range(2):
            state = graph.invoke(TICKET, THREAD)
            assert (state["status"], state["spent"]["calls"]) == ("escalated: cost cap", 3)


@pytest.mark.parametrize(("calls", "used"), [(2, 1), (3, 3), (4, 3)])
def test_a_callers_budget_is_an_exit_too(calls, used):
    with dspy.context(lm=desk_lm("rude")), kit.Budget(calls=calls):
        state = desk()[0].invoke(TICKET, THREAD)
    assert (state["status"], state["spent"]["calls"]) == ("escalated: cost cap", used)


def test_the_example_delivers_to_its_outbox():
    graph = build(tickets.deliver, checkpointer=kit.checkpointer("threads.db"))
    with dspy.context(lm=desk_lm("none")):
        graph.invoke(TICKET, THREAD)
        reply = graph.invoke(Command(resume=True), THREAD)["reply"]
    assert json.loads(Path(".kit/outbox.jsonl").read_text())["text"] == reply


@pytest.mark.parametrize(
    ("category", "reply", "passing"),
    [
        ("billing", "You get it back in 5 days.", {"billing"}),
        ("billing", "It takes 15 days.", set()),
        ("billing", " ".join(POLICIES.values()), set()),
        (URGENT, "", {URGENT}),
    ],
)
def test_the_grader_reads_what_was_sent_and_an_evaluation_sends_nothing(category, reply, passing):
    with dspy.context(lm=scripted_lm({"category": category, "reply": reply, "objection": "none"})):
        report = kit.evaluate(tickets.graph, tickets.metric, tickets.task.test[::4])
    assert {row.example.category for row in report.rows if row.score} == passing
    assert not report.errors and not list(Path().iterdir())


def test_every_category_has_a_policy():
    assert set(get_args(Triage.fields["category"].annotation)) == {*POLICIES, URGENT} == set(tickets.TICKETS)
