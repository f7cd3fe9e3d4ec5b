import threading

import pytest

from kit.mini.conversation import EVERYONE, Hub, role_play, round_robin


def heard(hub):
    return {name: [message.text for message in inbox] for name, inbox in hub.inboxes.items()}


@pytest.fixture
def hub():
    hub = Hub("abc")
    hub.open("pack", "ab")
    return hub


def test_a_message_reaches_only_those_addressed_and_present(hub):
    hub.send("a", "pack", "secret")
    hub.send("host", "c", "direct")
    hub.leave("b")
    hub.send("c", EVERYONE, "public")
    assert heard(hub) == {"a": ["secret", "public"], "b": ["secret"], "c": ["direct", "public"]}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda hub: hub.send("c", "pack", "let me in"),
        lambda hub: hub.send("a", "typo", "secret"),
        lambda hub: hub.open("a", "bc"),
        lambda hub: hub.open("club", ["stranger"]),
    ],
)
def test_misuse_delivers_nothing(hub, misuse):
    with pytest.raises((ValueError, PermissionError)):
        misuse(hub)
    assert not hub.log
    assert not any(hub.inboxes.values())


def test_fan_out_asks_all_at_once_and_a_failure_gets_its_default(hub):
    together = threading.Barrier(3)

    def ask(name, inbox):
        together.wait(timeout=30)
        return inbox[0].text

    hub.send("a", "pack", "c")
    assert hub.fan_out("abc", ask, default=lambda name: "abstain") == {"a": "c", "b": "c", "c": "abstain"}
    assert [(name, type(error)) for name, error in hub.failures] == [("c", IndexError)]


def test_a_round_robin_takes_turns_until_the_word_ends_a_message():
    agents = {
        "engineer": lambda inbox: f"draft {len(inbox)}",
        "reviewer": lambda inbox: "Good. TERMINATE." if len(inbox) > 2 else "I will say TERMINATE once it works.",
    }
    status, transcript = round_robin(agents, "Build it.")
    assert (status, [message.sender for message in transcript]) == ("done", ["task", *agents, *agents])
    assert transcript[3].text == "draft 3"
    assert round_robin(agents, "Build it.", max_turns=3) == ("turn_cap", transcript[:4])


def test_in_role_play_briefings_are_private_and_only_the_instructor_ends_it():
    def solver(inbox):
        assert not any("You are the trader" in message.text for message in inbox)
        return "TASK_DONE"

    instructions = iter(["Fetch prices.", "Plot them.", "<TASK_DONE>"])
    status, transcript = role_play(lambda inbox: next(instructions), solver, "Chart a stock.", ("trader", "coder"))
    assert (status, [message.sender for message in transcript[3:]]) == ("done", ["trader", "coder"] * 2 + ["trader"])
    assert role_play(lambda inbox: "", solver, "Chart a stock.", ("trader", "coder"), max_turns=2).status == "turn_cap"
