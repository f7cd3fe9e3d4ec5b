"""History, pruning, and whose a thread is."""

import json
import textwrap
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import RemoveMessage
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send

import kit
from kit.runtime.threads import Threads
from tests.runtime.checkpoints.shapes import State, ask, chain, on, python, talker, texts

AGENTS = """
    import itertools, kit
    from langchain.agents import create_agent
    from langchain_core.language_models import GenericFakeChatModel

    def agent(prompt):
        model = GenericFakeChatModel(messages=itertools.repeat("ok"))
        return create_agent(model, system_prompt=prompt, checkpointer=kit.checkpointer())

    graph, twin = agent("Help."), agent("Help.")
"""


def steps(graph, thread="t"):
    return [
        (state.config["configurable"]["checkpoint_id"], state.metadata["step"], tuple(t.name for t in state.tasks))
        for state in graph.get_state_history(on(thread))
    ]


def test_the_history_is_langgraphs_and_opens_no_checkpoint(saver, monkeypatch):
    builder = StateGraph(State)
    for name in ("b", "a", "b2", "joined", "sent", "deferred", "last"):
        builder.add_node(name, lambda state: {"messages": ["hi"]}, defer=name in ("deferred", "last"))
    builder.add_edge(START, "a").add_edge(START, "b").add_edge("b", "b2").add_edge(["a", "b2"], "joined")
    builder.add_conditional_edges("joined", lambda state: [Send("sent", {})] * 2).add_edge(["a", "b"], "deferred")
    graph = builder.add_edge("a", "last").compile(checkpointer=saver)
    flow = entrypoint(checkpointer=saver)(lambda value: value)
    for each, thread in ((graph, "t"), (flow, "f")):
        each.invoke({"left": 1}, on(thread))
        expected = steps(each, thread)
        with monkeypatch.context() as patch:
            patch.setattr(saver.serde, "loads_typed", None)
            assert [(m.checkpoint, m.step, m.next) for m in Threads(each).history(thread)] == expected
    saver.execute("DELETE FROM kit_steps")  # As if a stock saver had written them.
    assert [(m.checkpoint, m.step, m.next) for m in Threads(graph).history("t", 3)] == steps(graph)[:3]


@pytest.mark.parametrize("keep", [2, 5, 9, 100])
def test_pruning_keeps_the_last_checkpoints_whole(saver, keep):
    graph = chain(saver, ("talk", talker(True, "")), ("more", lambda state: {"messages": ["more"]}), ask)
    threads = Threads(graph)
    threads.answer(threads.run({"left": 2}, "t").id, "one")
    branch = graph.get_state(on()).parent_config
    for text in ("left", "right"):  # Two checkpoints with one parent.
        graph.update_state(branch, {"messages": [text]}, "ask")
    threads.run({"left": 1}, "t")

    def kept():
        return [(s.config, s.values, s.next, s.interrupts) for s in graph.get_state_history(on(), limit=keep)]

    before = kept()
    expected = texts(threads.answer(threads.fork("t").id, "two").values)
    for _ in range(2):
        assert threads.prune(["t"], keep=keep) == ["t"]
        assert kept() == before and len(threads.history("t")) == len(before)
    assert texts(threads.answer("t", "two").values) == expected
    with pytest.raises(kit.KitError, match="cannot keep 0"):
        threads.prune(["t"], keep=0)


def test_a_removed_message_leaves_the_disk_with_the_next_pruning():
    graph = chain(saver := kit.checkpointer("t.db"), ("work", lambda state: {}))
    secret, _ = graph.invoke({"messages": ["my secret", "hello"]}, on())["messages"]
    graph.invoke({"messages": [RemoveMessage(secret.id)]}, on())
    saver.prune(["t"])
    assert texts(graph.get_state(on()).values) == ["hello"]
    assert not any(b"my secret" in file.read_bytes() for file in Path().glob("t.db*"))


def test_agents_with_the_same_nodes_own_only_their_threads(saver):
    def agent(prompt, **options):
        model = GenericFakeChatModel(messages=iter(["ok"] * 2))
        return create_agent(model, system_prompt=prompt, checkpointer=saver, **options)

    agents = {"help": agent("Help."), "bill": agent("Bill."), "named": agent("Help.", name="named")}
    for thread, graph in agents.items():
        graph.with_config(tags=["a copy"]).invoke({"messages": "hi"}, on(thread))
    for own, graph in agents.items():
        assert [thread for thread in agents if Threads(graph).owns(thread)] == [own]
    assert Threads(agent("Edited.", name="named")).owns("named")
    assert Threads(agents["help"]).owns(Threads(agents["help"]).fork("help").id)
    with pytest.raises(kit.KitError, match="belongs to the graph 'named'"):
        Threads(agents["bill"]).run({"messages": "hi"}, "named")
    saver.execute("UPDATE kit_threads SET graph = NULL")
    assert not Threads(agents["help"]).owns("help")


def test_the_command_prunes_only_its_graphs_threads_also_after_an_edit():
    for name in ("support.py", "billing.py"):
        Path(name).write_text(textwrap.dedent(AGENTS))
    python("""
        import billing, support
        for name, graph in dict(own=support.graph, twin=support.twin, billing=billing.graph).items():
            graph.invoke({"messages": "hi"}, on(name))
    """)
    Path("support.py").write_text(textwrap.dedent(AGENTS).replace("Help.", "Help kindly."))
    command = "from kit.cli.main import main; main(sys.argv[1:])"
    prune = ("threads", "prune", "support.py:graph", "--older-than", "0", "--json")
    assert json.loads(python(command, *prune, "--keep", "2"))["pruned"] == ["own"]
    assert len(list(kit.checkpointer().list(on("own")))) == 2
    assert json.loads(python(command, *prune, "--delete"))["of_other_graphs"] == ["billing", "twin"]
    assert [thread.id for thread in kit.checkpointer().index.summaries()] == ["billing", "twin"]
