"""Fitting a copy of a graph to Temporal's LangGraph plugin, which changes the nodes that it is given."""

import copy
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.channels import DeltaChannel
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.memory import InMemoryStore
from temporalio import workflow
from temporalio.langgraph import LangGraphPlugin

from kit.private.langgraph.graphs import walk_nodes
from kit.private.langgraph.remote import DEFAULT_MAX_STEPS, async_only, without_node_defaults
from kit.temporal import connection
from kit.temporal.graphs.errors import NoMemoryBetweenSteps, NotAdaptable
from kit.temporal.graphs.messages import message_keys
from kit.temporal.graphs.retries import Retries
from kit.temporal.graphs.step import Host, Step
from kit.temporal.graphs.workflow import Activity, Adapted
from kit.temporal.payloads import VERSION
from kit.temporal.timers import length_of
from kit.values import digest

LONGEST_STEP = timedelta(hours=1)


def check(graph: Any) -> None:
    if not isinstance(graph, CompiledStateGraph):
        kind = "`builder.compile()`" if isinstance(graph, StateGraph) else "a StateGraph, and no @entrypoint"
        raise NotAdaptable(f"A workflow is made from a compiled graph, not a {type(graph).__name__}. Pass {kind}.")
    if isinstance(graph.store, InMemoryStore):
        raise NotAdaptable("An InMemoryStore is lost with its worker. Give the graph a store that all workers share.")
    for name, spec in graph.builder.nodes.items():
        metadata = spec.metadata or {}
        if spec.cache_policy and graph.cache is not None:
            raise NotAdaptable(f"Node {name!r} has a cache_policy, which a replay could not repeat. Remove it.")
        if metadata.get("execute_in", "activity") != "activity":
            raise NotAdaptable(f"Node {name!r} sets execute_in. Nodes run as activities; wait with kit.temporal.timer.")
        if option := next((key for key in ("retry_policy", "summary_fn") if key in metadata), None):
            raise NotAdaptable(f"Node {name!r} has {option} in its metadata. Use add_node(retry_policy=), or summary.")
        if any(sub.interrupt_before_nodes or sub.interrupt_after_nodes for sub in graph.nodes[name].subgraphs):  # type: ignore[attr-defined]
            raise NotAdaptable(f"The subgraph in node {name!r} has a breakpoint. Call interrupt() in its node instead.")
    for path, node in walk_nodes(graph):
        if any(getattr(subgraph, "checkpointer", None) is True for subgraph in node.subgraphs):
            raise NoMemoryBetweenSteps(path)


def shape(graph: CompiledStateGraph, has_step_store: bool) -> str:
    """A hash of what a replay depends on. What a node or a router does is in the history, and so is not part of it."""
    builder = graph.builder
    nodes = {
        name: [spec.error_handler_node, spec.defer, bool(length_of(spec.runnable))]
        for name, spec in builder.nodes.items()
    }
    routers = {
        source: [(name, sorted(map(str, (branch.ends or {}).items()))) for name, branch in group.items()]
        for source, group in builder.branches.items()
        if group
    }
    edges = sorted(builder.edges), sorted(builder.waiting_edges)
    keys = {key: type(channel).__name__ for key, channel in builder.channels.items()}
    breakpoints = graph.interrupt_before_nodes, graph.interrupt_after_nodes
    return digest([VERSION, nodes, routers, edges, keys, breakpoints, has_step_store])[:8]


def adapt(host: Host, name: str) -> tuple[Adapted, LangGraphPlugin]:
    original, steps = host.graph.builder, _Steps(host)
    builder = without_node_defaults(copy.copy(original))
    builder.nodes = {node: steps.node(node, spec) for node, spec in original.nodes.items()}
    builder.branches = defaultdict(dict)
    for source, group in original.branches.items():
        builder.branches[source] = {key: steps.router(source, key, branch) for key, branch in group.items()}
    timeouts = {
        "start_to_close_timeout": LONGEST_STEP,
        "heartbeat_timeout": timedelta(seconds=connection.LEASE_SECONDS),
    }
    plugin = LangGraphPlugin(graphs={name: steps.for_plugin}, default_activity_options=timeouts)
    graph = builder.compile(
        interrupt_before=host.graph.interrupt_before_nodes,  # type: ignore[arg-type]
        interrupt_after=host.graph.interrupt_after_nodes,  # type: ignore[arg-type]
    )
    deltas = {key for key, channel in original.channels.items() if isinstance(channel, DeltaChannel)}
    max_steps = merge_configs(host.graph.config, host.config).get("recursion_limit", DEFAULT_MAX_STEPS)
    return Adapted(graph, message_keys(original), deltas, max_steps, host.step_store is not None), plugin


class _Steps:
    """The plugin gets a graph with a plain node for each step, and the copy calls what the plugin turns them into."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.for_plugin: StateGraph[Any] = StateGraph(dict)

    def node(self, name: str, spec: Any) -> Any:
        if length := length_of(spec.runnable):

            async def run(state: Any, config: RunnableConfig) -> Any:
                await workflow.sleep(length(state), summary=name)
        else:
            title, retries = f"node {name!r}", Retries(spec.retry_policy)
            step = Step(self._host, name, title, spec.runnable, retries, timeout=spec.timeout, metadata=spec.metadata)
            activity = self._activity(name, step, retries, spec.metadata or {})

            async def run(state: Any, config: RunnableConfig) -> Any:
                flow = workflow.instance()
                return flow.identified(await flow.call(activity, state, config, is_node=True))

        return replace(
            spec, runnable=async_only(run), metadata=None, retry_policy=None, cache_policy=None, timeout=None
        )

    def router(self, source: str, key: str, branch: Any) -> Any:
        """A router may call a model or read a clock, so its choice has to be in the history too."""
        title, retries = f"the router after {source!r}", Retries(None)
        activity = self._activity(f"{source}.{key}", Step(self._host, source, title, branch.path, retries), retries, {})

        async def route(state: Any, config: RunnableConfig) -> Any:
            return await workflow.instance().call(activity, state, config, is_node=False)

        return branch._replace(path=async_only(route))

    def _activity(self, name: str, step: Step, retries: Retries, metadata: dict[str, Any]) -> Activity:
        options = {**metadata, "execute_in": "activity", "retry_policy": retries.bound}
        action: Any = step.run
        self.for_plugin.add_node(name, action, metadata=options)
        runnable: Any = self.for_plugin.nodes[name].runnable
        return lambda sealed: runnable.afunc(sealed)  # Looked up late: the plugin has yet to replace it.
