import mlflow
import pytest
from langgraph import types
from langgraph.graph import START, StateGraph

import kit
from tests.shapes import State


@pytest.mark.skipif(not hasattr(types, "TracePolicy"), reason="needs LangGraph 1.3")
def test_a_nodes_trace_policy_hides_its_payloads():
    policy = types.TracePolicy(process_inputs=lambda state: "hidden", process_outputs=lambda update: "hidden too")
    builder = StateGraph(State).add_node("n", lambda state: {"answer": "a"}, trace_policy=policy)
    kit.track()
    assert builder.add_edge(START, "n").compile().invoke({"question": "q"})["answer"] == "a"
    mlflow.flush_trace_async_logging()
    [trace] = mlflow.search_traces(return_type="list")
    [span] = trace.search_spans(name="n")
    assert (span.inputs, span.outputs) == ("hidden", "hidden too")
