"""Agents that other people's packages build compile as they are."""

import re

import pytest

import kit
from kit.testing import ModelServer
from tests.bridge.agent_packages import __file__ as script
from tests.bridge.agent_packages import build
from tests.bridge.test_served import in_a_new_process
from tests.shapes import rows


def simulated(prompt):
    """Delegates, and spells loudly for every third word or once an example shows the tool."""
    asked = max(index for index, message in enumerate(prompt.messages) if message["role"] == "user")
    word = re.findall(r"word\d+", str(prompt.messages[asked]["content"]))[-1]
    since = str(prompt.messages[asked + 1 :])
    answer = word.upper() if word.upper() in since else word
    if "You spell." in prompt.instructions:
        shown = "[Example]" in prompt.text and "WORD" in prompt.text
        loud = (shown or int(word[4:]) % 3 == 0) and "'shout'" not in since
        return {"tool_calls": [{"name": "shout", "args": {"word": word}}]} if loud else answer
    if "tool_calls" in since:
        return answer
    if "task" in prompt.tools:
        return {"tool_calls": [{"name": "task", "args": {"description": word, "subagent_type": "speller"}}]}
    return {"tool_calls": [{"name": "transfer_to_speller", "args": {}}]}


@pytest.mark.parametrize(
    ("package", "name", "tools"),
    [("deepagents", "deep_agent", ["task"]), ("langgraph_supervisor", "supervisor", ["transfer_to_speller"])],
)
def test_it_compiles_unedited_and_its_tuned_requests_reach_the_server_from_a_new_process(package, name, tools):
    pytest.importorskip(package)
    metric = lambda example, prediction: prediction.messages[-1].text == example.answer  # noqa: E731
    with ModelServer(simulated) as server:
        graph = build(name, server.url)
        with pytest.raises(kit.KitError, match=tools[0]):
            kit.compile(graph, metric, train=rows(2))
        splits = {"train": rows(4), "test": rows(2, 10)}
        result = kit.compile(graph, metric, **splits, optimizer="bootstrap", real_tools=["shout", *tools])
        assert (result.before.score, result.after.score) == (0, 1), result
        assert [line.changed for line in result.predictors] == [True, True]
        result.program.save("p.json")
        sent = len(server.requests)
        assert in_a_new_process(script, name, server.url, "p.json").strip() == "WORD50"
        assert all("[Example]" in str(request.body) for request in server.requests[sent:])
