import pytest

from evals.versus.random_graphs import MINI, REAL, observe
from kit.mini.graph import CompiledGraph

QUICK = range(200)


def disagreements(seeds):
    return (seed for seed in seeds if observe(seed, MINI) != observe(seed, REAL))


def test_the_mini_and_langgraph_agree_on_random_graphs():
    assert list(disagreements(QUICK)) == []


@pytest.mark.slow
def test_they_agree_on_many_more():
    assert list(disagreements(range(200, 3000))) == []


def test_the_graphs_reach_every_kind_of_ending():
    runs = [observe(seed, MINI) for seed in QUICK]
    kinds = {None, "InvalidUpdateError", "GraphRecursionError", "ZeroDivisionError", "KeyError"}
    assert kinds <= {run.get("error") for run in runs}
    assert sum("second input, result 0" in run for run in runs) > len(runs) / 3
    assert any("outage" in run and "error" not in run for run in runs)
    assert any(len(run.get("run, result 0", ({}, []))[1]) > 1 for run in runs)


def test_a_wrong_order_of_merging_is_noticed(monkeypatch):
    merge = CompiledGraph._merge
    monkeypatch.setattr(CompiledGraph, "_merge", lambda self, values, tasks: merge(self, values, tasks[::-1]))
    assert next(disagreements(QUICK), None) is not None
