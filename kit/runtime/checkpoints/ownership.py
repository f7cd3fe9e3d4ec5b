"""Which graph a thread belongs to. Graphs may share a database, and all of `create_agent`'s have the same nodes."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import BaseMessage
from langgraph.pregel import Pregel

from kit.private.langgraph.graphs import function_of, walk_nodes
from kit.runtime.checkpoints.classes import is_application
from kit.runtime.messages import MessageLog
from kit.values import digest

_UNNAMED = "LangGraph"
_described: WeakKeyDictionary[Any, GraphIdentity] = WeakKeyDictionary()


@dataclass(frozen=True)
class GraphIdentity:
    name: str
    variables: list[str]  # The globals that hold it, as `/path/file.py:variable`. They outlast edits of the graph.
    tools: list[str]
    content: str  # A digest of its functions, tools, prompts and models.
    message_keys: list[str]

    @classmethod
    def of(cls, graph: Pregel) -> GraphIdentity:
        if (source := _source(graph)) not in _described:
            tools = sorted({tool for _, node in walk_nodes(graph) for tool in getattr(node.bound, "tools_by_name", ())})
            content = digest([tools, {path: _described_node(node) for path, node in walk_nodes(graph)}])
            keys = [key for key, channel in graph.channels.items() if isinstance(channel, MessageLog)]
            _described[source] = cls("", _variables(source), tools, content, keys)
        return replace(_described[source], name=graph.name or _UNNAMED)

    @classmethod
    def read(cls, stored: str | None) -> GraphIdentity | None:
        return cls(**json.loads(stored)) if stored else None

    def stored(self) -> str:
        return json.dumps(asdict(self))

    def is_surely(self, graph: GraphIdentity) -> bool:
        """Whether this recorded graph is `graph`, perhaps before an edit or in another copy of the project."""
        if self.name != graph.name or self._lives_apart_from(graph):
            return False
        if self.content == graph.content:
            return True
        if not (self.variables and graph.variables):
            return self.name != _UNNAMED
        shared = {*map(_file, self.variables)} & {*map(_file, graph.variables)}
        # A loop's variable may hold one graph in one process and another in the next, so one match is not enough.
        differing = {*map(_file, {*self.variables} ^ {*graph.variables})}
        return bool(shared) and shared.isdisjoint(differing) and {*self.tools} <= {*graph.tools}

    def is_surely_not(self, graph: GraphIdentity) -> bool:
        """False for a graph that was only moved, only renamed or only edited."""
        return self.content != graph.content and (self.name != graph.name or self._lives_apart_from(graph))

    def __str__(self) -> str:
        return self.variables[0] if self.variables else repr(self.name)

    def _lives_apart_from(self, other: GraphIdentity) -> bool:
        own, others = ({Path(variable).name for variable in each.variables} for each in (self, other))
        return bool(own and others) and own.isdisjoint(others)


def _file(variable: str) -> str:
    return variable.rpartition(":")[0]


def _source(graph: Pregel) -> Any:
    """What a graph shares with its copies, tuned ones included."""
    return getattr(graph, "builder", None) or next(iter(graph.nodes.values()), graph)


def _variables(source: Any) -> list[str]:
    found = {
        f"{Path(module.__file__ or '').resolve()}:{name}"
        for module in filter(is_application, list(sys.modules.values()))
        for name, value in list(vars(module).items())
        if issubclass(type(value), Pregel) and _source(value) is source
    }
    return sorted(found)


def _described_node(node: Any) -> list[str | None]:
    function = function_of(node)
    cells = [cell for cell in getattr(function, "__closure__", None) or () if not repr(cell).endswith("empty>")]
    return [getattr(function, "__qualname__", type(function).__name__), *(_setting(c.cell_contents) for c in cells)]


def _setting(value: Any) -> str | None:
    """The text of a prompt, or the name of a model, that a node closes over."""
    fields = vars(value) if hasattr(type(value), "bind_tools") else {"model": value}
    setting = value.text if isinstance(value, BaseMessage) else fields.get("model_name") or fields.get("model")
    return setting if isinstance(setting, str) else None
