"""Each private name that the bridge relies on."""

import inspect

import dspy
from dspy.utils.parallelizer import ParallelExecutor
from langgraph.pregel import Pregel

from kit.private.langgraph.graphs import custom_stream_writer, function_of, state_keys
from kit.private.predictors import mark_uncompiled
from tests.shapes import chain


def test_pregel_defaults_ends_in_checkpointer_store_cache_and_durability():
    source = inspect.getsource(inspect.unwrap(Pregel._defaults))
    assert "".join(source.split()).endswith("checkpointer,store,cache,durability,)")


def test_parallel_executor_execute_takes_function_and_data():
    assert list(inspect.signature(ParallelExecutor.execute).parameters) == ["self", "function", "data"]


def test_pregel_read_holds_the_channels_and_the_idle_stream_writer_no_closure():
    seen = []

    def look(state, config):
        seen.append((state_keys(config) >= {"question", "answer"}, custom_stream_writer() is not None))

    graph = chain(look)
    graph.invoke({}), list(graph.stream({}, stream_mode="custom"))
    assert seen == [(True, False), (True, True)] and function_of(graph.nodes["look"]) is look


def test_compiled_is_the_flag_that_optimizers_set():
    module = dspy.BootstrapFewShot().compile(dspy.Predict("a -> b"), trainset=[dspy.Example(a="", b="")])
    assert module._compiled
    mark_uncompiled(module)
    assert not module._compiled
