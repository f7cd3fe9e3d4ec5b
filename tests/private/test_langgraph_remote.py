from langgraph.errors import NodeError
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Send

from kit.private.langgraph.remote import handled_error, state_beside, supply, without_node_defaults
from tests.shapes import State


def test_langgraph_still_keeps_state_error_and_attempt_in_the_config():
    calls, error, seen = [{"type": "tool_call"}], NodeError("a", ValueError()), []

    def node(state, config):
        supplied = supply(config, {"topic": "other"}, error, 3)
        seen.extend([state_beside(calls, config), state_beside(calls, supplied), handled_error(supplied)])
        seen.append(get_runtime().execution_info.node_attempt)

    builder = StateGraph(State).add_node(node).add_conditional_edges(START, lambda state: Send("node", calls))
    builder.compile().invoke({"topic": "own"})
    assert seen == [{"topic": "own"}, {"topic": "other"}, error, 3]


def test_langgraph_still_keeps_node_defaults_on_the_builder():
    builder = StateGraph(State).add_node("a", lambda state: None).add_edge(START, "a")
    builder.set_node_defaults(error_handler=lambda state: None)
    assert list(without_node_defaults(builder).compile().builder.nodes) == ["a"]
