import operator
from typing import Annotated, TypedDict

import dspy
from hypothesis import given
from hypothesis import strategies as st
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

import kit
from kit.bridge.outcome import outcome_of
from kit.evaluation.overlay import OverlayStore
from tests.shapes import chain, learner_lm

shapes = st.recursive(
    st.integers(0, 2), lambda inner: st.tuples(st.booleans(), st.lists(inner, min_size=1, max_size=3)), max_leaves=6
)


class Log(TypedDict):
    log: Annotated[list, operator.add]


def build(shape, predictors, path):
    """A leaf calls one of a few shared predictors with its own path; a branch runs its parts in turn or at once."""
    if isinstance(shape, int):
        return lambda state: predictors[shape](question=path) and {}
    parallel, parts = shape
    nodes = [(f"n{index}", build(part, predictors, f"{path}/n{index}")) for index, part in enumerate(parts)]
    if not parallel:
        return chain(*nodes, state=Log)
    builder = StateGraph(Log)
    for name, node in nodes:
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


@given(shapes)
def test_in_any_nesting_each_node_gets_its_own_prompt_in_graph_order(shape):
    graph = chain(("top", build(shape, [dspy.Predict("question -> answer") for _ in range(3)], "top")), state=Log)
    with dspy.context(lm=(model := learner_lm())):
        program = kit.GraphProgram(graph).discover([dspy.Example(log=[]).with_inputs("log")])
        for name, predictor in program.named_predictors():
            predictor.signature = predictor.signature.with_instructions(f"I am {name}")
        model.prompts.clear()
        nodes = [call.node for call in outcome_of(program(log=[])).calls]
        program.graph.invoke({"log": []})
    assert nodes == sorted(nodes) and len(model.prompts) == 2 * len(nodes) == 2 * len(program.predictors())
    assert all(f"I am {prompt.inputs['question']}:" in prompt.instructions for prompt in model.prompts)


writes = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"), st.none() | st.integers(0, 1)), max_size=8)


@given(writes, writes)
def test_an_overlay_reads_like_a_written_store_and_leaves_its_base_alone(earlier, later):
    def written(store, *batches):
        for namespace, key, value in (write for batch in batches for write in batch):
            store.delete((namespace,), key) if value is None else store.put((namespace,), key, {"v": value})
        return store

    def contents(store):
        found = [store.search((), filter=only) for only in (None, {"v": 1})]
        return [sorted((item.namespace, item.key, item.value["v"]) for item in items) for items in found]

    base = written(InMemoryStore(), earlier)
    assert contents(written(OverlayStore(base), later)) == contents(written(InMemoryStore(), earlier, later))
    assert contents(base) == contents(written(InMemoryStore(), earlier))
