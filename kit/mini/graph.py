"""Mini LangGraph, 1 of 3, with LangGraph's own names.

A run is a series of supersteps. Every node of a superstep sees the same state; when all have finished, their updates
are merged, the result is saved, and their edges name the nodes of the next. Pausing, resuming after a crash, editing
and forking are all the same act: load a checkpoint, and carry on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_type_hints

from kit.mini.checkpoints import Checkpoint, SqliteSaver, Task

START, END = "__start__", "__end__"
OVERWRITE = "__overwrite__"  # The update {key: {OVERWRITE: value}} goes past the key's reducer.
State = dict[str, Any]
Config = dict[str, Any]  # {"configurable": {"thread_id": ..., "checkpoint_id": ...}, "recursion_limit": ...}
Node = Callable[[Any], Any]


class InvalidUpdateError(Exception):
    """An update that cannot be merged into the state."""


class GraphRecursionError(RecursionError):
    """The run used up its supersteps."""


class Send(NamedTuple):
    """Returned by a router: run `node` on `arg` in place of the state, once for each Send."""

    node: str
    arg: State


class Command(NamedTuple):
    """As an input: the answer to the pause, or a dict of answers by interrupt id."""

    resume: Any


class Interrupt(NamedTuple):
    value: Any
    id: str


class Snapshot(NamedTuple):
    values: State
    next: tuple[str, ...]
    interrupts: tuple[Interrupt, ...]
    config: Config


class _Pause(BaseException):
    """Not an Exception, so that a node's own error handling lets it through."""


_answers: ContextVar[Iterator[Any]] = ContextVar("mini_answers")


def interrupt(request: Any) -> Any:
    """Pause the run. On resuming, the node starts again from its top, and this call returns the answer."""
    for answer in _answers.get():
        return answer
    raise _Pause(request)


class StateGraph:
    """`schema` is a TypedDict. A key written `Annotated[list, reducer]` merges its updates; others are replaced."""

    def __init__(self, schema: type) -> None:
        self.keys = get_type_hints(schema, include_extras=True)
        self.reducers = {key: hint.__metadata__[-1] for key, hint in self.keys.items() if hasattr(hint, "__metadata__")}
        self.nodes: dict[str, Node] = {START: lambda given: given}
        self.edges: list[tuple[str, str]] = []
        self.joins: dict[str, tuple[set[str], str]] = {}
        self.routers: list[tuple[str, Node, dict[Any, str] | None]] = []

    def add_node(self, name: str, function: Node) -> Self:
        if name in self.nodes or name == END:
            raise ValueError(f"The name {name!r} is taken.")
        self.nodes[name] = function
        return self

    def add_edge(self, source: str | Sequence[str], target: str) -> Self:
        """With several sources, the target waits for all of them."""
        if isinstance(source, str):
            self.edges.append((source, target))
        else:
            self.joins[f"{'+'.join(source)}:{target}"] = (set(source), target)
        return self

    def add_conditional_edges(self, source: str, router: Node, targets: list[str] | dict | None = None) -> Self:
        """`router(state)` returns a node's name (or a key of `targets`), a Send, or a list of those."""
        paths = dict(zip(targets, targets, strict=True)) if isinstance(targets, list) else targets
        self.routers.append((source, router, paths))
        return self

    def compile(self, checkpointer: SqliteSaver | None = None) -> CompiledGraph:
        named = {name for edge in self.edges for name in edge}
        named |= {name for sources, target in self.joins.values() for name in (*sources, target)}
        named |= {name for source, _, paths in self.routers for name in (source, *(paths or {}).values())}
        if unknown := named - {*self.nodes, END}:
            raise ValueError(f"An edge names {', '.join(sorted(unknown))}, but there is no such node.")
        if START not in named:
            raise ValueError("The graph needs an edge from START.")
        return CompiledGraph(self, checkpointer)


@dataclass
class CompiledGraph:
    builder: StateGraph
    checkpointer: SqliteSaver | None

    def invoke(self, given: State | Command | None, config: Config | None = None) -> State:
        """Start from an input, answer a pause with a Command, or carry on with None."""
        config = config or {}
        checkpoint = self._begin(given, config)
        # LangGraph's own count: two more than the limit, less one if the run begins by making a checkpoint.
        supersteps = config.get("recursion_limit", 10_007) + (1 if checkpoint.id is None else 2)
        self._save(checkpoint, config)
        for _ in range(supersteps):
            if not checkpoint.tasks:
                return checkpoint.values
            for task in checkpoint.tasks:
                if task.update is None:  # After a pause or a crash, a task that had finished does not run again.
                    self._run(task, checkpoint.values)
                    self._save(checkpoint, config)
            if interrupts := _interrupts(checkpoint):
                return self._merge(checkpoint.values, checkpoint.tasks) | {"__interrupt__": list(interrupts)}
            checkpoint = self._save(self._advance(checkpoint, checkpoint.tasks), config)
        raise GraphRecursionError("The run did not end. Give the loop an exit, or raise the recursion_limit.")

    def get_state(self, config: Config) -> Snapshot:
        checkpoint = self._load(config)
        if "checkpoint_id" in config["configurable"]:
            return _snapshot(checkpoint, config)
        waiting = tuple(task.node for task in checkpoint.tasks if task.update is None)
        values = self._merge(checkpoint.values, checkpoint.tasks)
        return _snapshot(checkpoint, config)._replace(values=values, next=waiting)

    def get_state_history(self, config: Config) -> list[Snapshot]:
        """Newest first. Use a snapshot's `config` to fork from it."""
        return [_snapshot(checkpoint, config) for checkpoint in self._saver().history(_thread(config))]

    def update_state(self, config: Config, values: State, as_node: str | None = None) -> Config:
        """Act as if `as_node`, by default the last to run, had just returned `values`. Its edges say what is next."""
        checkpoint = self._load(config)
        writers = [as_node] if as_node else checkpoint.writers
        if len(writers) != 1 or writers[0] not in self.builder.nodes:
            raise InvalidUpdateError(f"Name one of the graph's nodes with as_node; it cannot be {writers}.")
        checkpoint.values = self.get_state(config).values
        task = Task(writers[0])
        self._finish(task, values, checkpoint.values)
        return _snapshot(self._save(self._advance(checkpoint, [task]), config), config).config

    def run_node(self, name: str, state: State) -> Any:
        return self.builder.nodes[name](state)

    def _begin(self, given: State | Command | None, config: Config) -> Checkpoint:
        checkpoint = self._load(config) if self.checkpointer or not isinstance(given, dict) else self._empty()
        if isinstance(given, dict):
            return replace(checkpoint, tasks=[Task(START, given)], parent=checkpoint.id, id=None)
        if checkpoint.id is None:
            raise ValueError(f"The thread {_thread(config)!r} has not started, so it needs an input.")
        if isinstance(given, Command):
            _answer(checkpoint, given.resume)
        elif "checkpoint_id" in config["configurable"]:  # A fork: the same tasks, from scratch, on a new branch.
            tasks = [Task(task.node, task.input) for task in checkpoint.tasks]
            if replace(checkpoint, tasks=tasks) != self._saver().get(_thread(config)):  # An edit has begun its own.
                checkpoint = replace(checkpoint, tasks=tasks, parent=checkpoint.id, id=None)
        return checkpoint

    def _run(self, task: Task, values: State) -> None:
        token = _answers.set(iter(task.answers))
        try:
            self._finish(task, self.run_node(task.node, dict(values if task.input is None else task.input)), values)
        except _Pause as pause:
            task.paused, task.request = True, pause.args[0]
        finally:
            _answers.reset(token)

    def _finish(self, task: Task, update: Any, values: State) -> None:
        if not isinstance(update, dict | None):
            raise InvalidUpdateError(f"{task.node} must return a dict or None, not {update!r}.")
        task.update = {key: value for key, value in (update or {}).items() if key in self.builder.keys}
        task.goto = [(target, None) for source, target in self.builder.edges if source == task.node]
        for source, router, paths in self.builder.routers:
            if source == task.node:
                # A router sees all that its own node returned, and nothing of what the node's siblings did.
                chosen = router((update or {}) | self._merge(values, [task]))
                for choice in chosen if isinstance(chosen, list) else [chosen]:
                    task.goto.append(choice if isinstance(choice, Send) else (paths[choice] if paths else choice, None))
        if unknown := [node for node, _ in task.goto if node != END and node not in self.builder.nodes]:
            raise InvalidUpdateError(f"{task.node} leads to {unknown[0]!r}, but there is no such node.")
        task.paused = False

    def _merge(self, values: State, tasks: list[Task]) -> State:
        merged, replaced_by = dict(values), dict[str, str]()
        for task in tasks:
            for key, value in (task.update or {}).items():
                overwrites = isinstance(value, dict) and OVERWRITE in value
                if key in self.builder.reducers and not overwrites:
                    if key not in replaced_by:
                        merged[key] = self.builder.reducers[key](merged[key], value) if key in merged else value
                elif key in replaced_by:
                    both = f"{replaced_by[key]} and {task.node}"
                    raise InvalidUpdateError(f"{both} both replaced {key!r} in one superstep. Merge with a reducer.")
                else:
                    merged[key], replaced_by[key] = value[OVERWRITE] if overwrites else value, task.node
        return merged

    def _advance(self, checkpoint: Checkpoint, finished: list[Task]) -> Checkpoint:
        """The checkpoint after a superstep. A node that many edges lead to runs once; each Send runs by itself."""
        writers = {task.node for task in finished}
        goto = [step for task in finished for step in task.goto]
        arrived = {}
        for join, (sources, target) in self.builder.joins.items():
            earlier = checkpoint.arrived.get(join, [])
            if len(earlier) == len(sources) and finished is checkpoint.tasks:  # Its target ran, so it starts again.
                earlier = []
            arrived[join] = sorted(sources & {*earlier, *writers})
            if len(arrived[join]) == len(sources):
                goto.append((target, None))
        tasks = [Task(node) for node in sorted({node for node, arg in goto if arg is None} - {END})]
        tasks += [Task(node, arg) for node, arg in goto if arg is not None]
        return Checkpoint(self._merge(checkpoint.values, finished), tasks, arrived, sorted(writers), checkpoint.id)

    def _empty(self) -> Checkpoint:
        values = {}
        for key in self.builder.reducers:
            with suppress(TypeError):  # A type such as `int | None` has no empty value; its first update starts it.
                values[key] = self.builder.keys[key].__origin__()
        return Checkpoint(values, writers=[START])

    def _saver(self) -> SqliteSaver:
        if self.checkpointer is None:
            raise RuntimeError("Threads need a checkpointer: compile(checkpointer=SqliteSaver(path)).")
        return self.checkpointer

    def _load(self, config: Config) -> Checkpoint:
        return self._saver().get(_thread(config), config["configurable"].get("checkpoint_id")) or self._empty()

    def _save(self, checkpoint: Checkpoint, config: Config) -> Checkpoint:
        if self.checkpointer:
            self.checkpointer.put(_thread(config), checkpoint)
        return checkpoint


def _thread(config: Config) -> str:
    if "thread_id" not in config.get("configurable", {}):
        raise ValueError('Name the thread: {"configurable": {"thread_id": "1"}}.')
    return str(config["configurable"]["thread_id"])


def _paused(checkpoint: Checkpoint) -> dict[str, Task]:
    """By interrupt id, which names one request: an answer to an earlier one cannot be taken for it."""
    tasks = enumerate(checkpoint.tasks)
    return {f"interrupt-{checkpoint.id}-{n}-{len(task.answers)}": task for n, task in tasks if task.paused}


def _interrupts(checkpoint: Checkpoint) -> tuple[Interrupt, ...]:
    return tuple(Interrupt(task.request, name) for name, task in _paused(checkpoint).items())


def _snapshot(checkpoint: Checkpoint, config: Config) -> Snapshot:
    place = {"configurable": {"thread_id": _thread(config), "checkpoint_id": checkpoint.id}}
    return Snapshot(checkpoint.values, tuple(task.node for task in checkpoint.tasks), _interrupts(checkpoint), place)


def _answer(checkpoint: Checkpoint, resume: Any) -> None:
    paused = _paused(checkpoint)
    by_id = isinstance(resume, dict) and any(str(key).startswith("interrupt-") for key in resume)
    if not by_id and len(paused) != 1:
        raise RuntimeError(f"{len(paused)} nodes are waiting. One answer needs one; for more, answer by interrupt id.")
    for name, task in paused.items():
        if not by_id or name in resume:
            task.answers.append(resume[name] if by_id else resume)
            task.paused = False
