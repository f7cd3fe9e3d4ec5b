"""Running a graph's durable threads, and looking after them."""

import builtins
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NotRequired, Required, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.types import Command

from kit.errors import KitError, halts_as_errors
from kit.private.langgraph.checkpoints import could_have_written
from kit.private.langgraph.graphs import needs_event_loop
from kit.runtime.answers import UNKNOWN_EFFECT
from kit.runtime.checkpoints import Checkpointer, ThreadConflict, checkpointer, upkeep
from kit.runtime.checkpoints.extract import address
from kit.runtime.checkpoints.history import Moment, history
from kit.runtime.checkpoints.index import STATUSES, ThreadSummary
from kit.runtime.checkpoints.ownership import GraphIdentity
from kit.runtime.checkpoints.runs import ANSWERING
from kit.runtime.loop import wait_for_users
from kit.runtime.threads_requests import Request, choose, requests_of
from kit.runtime.tools import settle

Watcher = Callable[[tuple[str, ...], str, Any], None]
SHORT_ID = 8
_TEXT = (str, str | None, NotRequired[str], Required[str])


@dataclass(frozen=True)
class Thread:
    id: str
    status: str
    updated: datetime
    program: str | None
    values: Any
    next: tuple[str, ...]
    waiting: list[Request]
    error: str | None


class Threads:
    """The threads of one graph. A graph with no lasting checkpointer keeps them in `.kit/threads.db`.

    `config` and `context` go to every run, and `watch(namespace, mode, chunk)` sees its stream.
    """

    def __init__(
        self,
        graph: Pregel,
        location: str | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        watch: Watcher | None = None,
    ) -> None:
        self.saver = checkpointer(location) if location else saver_for(graph)
        self.graph = graph if self.saver is graph.checkpointer else graph.copy({"checkpointer": self.saver})
        self.config, self.context, self.watch = config, context, watch

    def list(self, status: str | None = None) -> builtins.list[ThreadSummary]:
        """Latest first."""
        if status not in (None, *STATUSES):
            raise KitError(f"There is no status {status!r}. Choose from: {', '.join(STATUSES)}.")
        return [thread for thread in self.saver.index.summaries() if status in (None, thread.status)]

    def get(self, thread_id: str) -> Thread:
        summary = self._summary(thread_id)
        state = self.graph.get_state(address(thread_id))
        waiting = [] if summary.status in ("running", "done") else requests_of(self.saver, thread_id, state)
        errors = (f"{task.name}: {task.error}" for task in state.tasks if task.error and task.name in state.next)
        error = next(errors, None)
        return Thread(**vars(summary), values=state.values, next=state.next, waiting=waiting, error=error)

    def owns(self, thread_id: str) -> bool:
        """Whether the thread records this graph as the one that last ran it. Several graphs may share a database."""
        recorded = self._graph_of(thread_id)
        return recorded is not None and recorded.is_surely(GraphIdentity.of(self.graph)) and self.fits(thread_id)

    def fits(self, thread_id: str) -> bool:
        """Whether this graph has the thread's nodes and keys."""
        head = self.saver.get(address(thread_id))
        return head is not None and could_have_written(self.graph, head)

    def request(self, thread_id: str, prefix: str | None = None) -> Request:
        """The one request that is waiting, or the one whose id starts with `prefix`."""
        return choose(self._idle(thread_id).waiting, prefix, thread_id)

    def history(self, thread_id: str, limit: int | None = None) -> builtins.list[Moment]:
        """Latest first."""
        self._summary(thread_id)
        return history(self.saver, thread_id, self.graph, limit)

    def checkpoint(self, thread_id: str, at: str | int | None = None) -> CheckpointTuple:
        """The checkpoint with this step number, id or end of an id; by default the latest."""
        self._summary(thread_id)
        if at is None:
            found = [self.saver.get_tuple(address(thread_id))]
        elif len(str(at)) < SHORT_ID and str(at).removeprefix("-").isdecimal():
            found = [*self.saver.list(address(thread_id), filter={"step": int(at)}, limit=1)]
        else:
            places = self.saver.query(
                "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ?", thread_id
            )
            matches = [place for place in places if place[1].endswith(str(at).lower())]
            found = [self.saver.get_tuple(address(thread_id, *matches[0]))] if len(matches) == 1 else []
        if not found or found[0] is None or "source" not in found[0].metadata:
            raise KitError(
                f"Thread {thread_id!r} has no single checkpoint {at!r}. Take a step or an id from its history."
            )
        return found[0]

    def run(self, inputs: Any, thread_id: str | None = None) -> Thread:
        """Start a thread, or give a finished one its next turn."""
        thread_id = thread_id or new_id()
        check_keys(self.graph, inputs, is_input=True)
        self._check_graph(thread_id)
        if any(thread.status != "done" for thread in self.saver.index.summaries(thread_id)):
            # LangGraph would drop the unfinished step, with its requests, and say nothing.
            raise KitError(f"Thread {thread_id!r} is not finished. Answer or resume it first, or use a new thread.")
        return self._advance(thread_id, inputs)

    def resume(self, thread_id: str) -> Thread:
        """Go on after a crash, an error or a breakpoint."""
        self._idle(thread_id)
        return self._advance(thread_id, None)

    def answer(self, thread_id: str, answer: Any, request: str | None = None) -> Thread:
        return self._answer(thread_id, request, lambda _: answer)

    def approve(self, thread_id: str, request: str | None = None) -> Thread:
        return self._answer(thread_id, request, Request.approval)

    def reject(self, thread_id: str, reason: str | None = None, request: str | None = None) -> Thread:
        return self._answer(thread_id, request, lambda asked: asked.rejection(reason))

    def edit(self, thread_id: str, args: dict[str, Any], request: str | None = None) -> Thread:
        """Approve a tool call with some of its arguments changed."""
        return self._answer(thread_id, request, lambda asked: asked.revision(args))

    def update(self, thread_id: str, values: dict[str, Any]) -> Thread:
        """Write to the state as a node would, and go on. A paused node starts again, and asks about what it sees."""
        thread = self._idle(thread_id)
        check_keys(self.graph, values)
        for key, value in values.items():
            _try_update(self.graph, key, thread.values, value)
        single = {key for key in values if not _has_reducer(self.graph, key)}
        upkeep.withdraw_edits(self.saver, self.checkpoint(thread_id), single)
        return self._advance(thread_id, Command(update=values))

    def settle(self, thread_id: str, answer: Any, request: str | None = None) -> Thread:
        """Say what became of an unknown effect (`{"result": ...}`, `{"retry": True}` or a refusal), and go on."""
        unknown = [asked for asked in self._idle(thread_id).waiting if asked.kind == UNKNOWN_EFFECT]
        settle(self.saver, thread_id, choose(unknown, request, thread_id).value["key"], answer)
        return self._advance(thread_id, None)

    def fork(self, thread_id: str, at: str | int | None = None, name: str | None = None) -> Thread:
        """A new thread that stands where this one stood at a checkpoint. It does not run until resumed."""
        name = name or new_id()
        upkeep.fork(self.saver, self.checkpoint(thread_id, at), name)
        return self.get(name)

    def prune(self, thread_ids: Sequence[str], *, delete: bool = False, keep: int = 1) -> builtins.list[str]:
        """Drop all but the last `keep` checkpoints, or the threads. Returns those changed; a running one never is."""
        for thread_id in thread_ids:
            self._summary(thread_id)
        return upkeep.prune(self.saver, thread_ids, "delete" if delete else "keep_latest", keep)

    def _summary(self, thread_id: str) -> ThreadSummary:
        if not (found := self.saver.index.summaries(thread_id)):
            raise KitError(f"There is no thread {thread_id!r} in {self.saver.location}. List the threads to find it.")
        return found[0]

    def _idle(self, thread_id: str) -> Thread:
        self._check_graph(thread_id)
        if (thread := self.get(thread_id)).status == "running":
            raise ThreadConflict(f"Thread {thread_id!r} is taken by another run. Look at it again when that has ended.")
        tasks = self.graph.get_state(address(thread_id)).tasks
        if thread.status == "waiting":
            tasks = tuple(task for task in tasks if task.interrupts or task.error)
        if thread.status != "done" and not tasks:
            raise KitError(f"Thread {thread_id!r} stopped at a node that this graph lacks. Use the graph that ran it.")
        return thread

    def _answer(self, thread_id: str, prefix: str | None, answer_to: Callable[[Request], Any]) -> Thread:
        request = self.request(thread_id, prefix)
        answer = answer_to(request)
        if request.kind == UNKNOWN_EFFECT:
            return self.settle(thread_id, answer, request.id)
        return self._advance(thread_id, Command(resume={request.id: answer}), **{ANSWERING: request.id})

    def _graph_of(self, thread_id: str) -> GraphIdentity | None:
        return GraphIdentity.read(self.saver.index.graph_of(thread_id))

    def _check_graph(self, thread_id: str) -> None:
        if (recorded := self._graph_of(thread_id)) and recorded.is_surely_not(GraphIdentity.of(self.graph)):
            raise KitError(
                f"Thread {thread_id!r} belongs to the graph {recorded}, so use that one. If this is that graph, "
                "moved or renamed, go on once with `graph.invoke`."
            )

    def _advance(self, thread_id: str, payload: Any, **settings: Any) -> Thread:
        options: dict[str, Any] = {
            "config": merge_configs(self.config, {"configurable": {"thread_id": thread_id, **settings}}),
            "context": self.context,
            "stream_mode": ["updates", "messages", "custom"] if self.watch else ["updates"],
            "subgraphs": self.watch is not None,
        }
        watch = self.watch or (lambda *_: None)

        async def follow() -> None:
            async for event in self.graph.astream(payload, **options):
                watch(*event)

        with halts_as_errors():
            if needs_event_loop(self.graph):
                wait_for_users(follow())
            else:
                for event in self.graph.stream(payload, **options):
                    watch(*event)
        return self.get(thread_id)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def saver_for(graph: Pregel) -> Checkpointer:
    own = getattr(graph, "checkpointer", None)
    if isinstance(own, Checkpointer):
        return own
    if isinstance(own, InMemorySaver | bool | None):
        return checkpointer()
    raise KitError(
        f"The graph's {type(own).__name__} cannot keep two runs apart. Compile the graph with "
        "`kit.checkpointer(...)` on the same database, which keeps its threads."
    )


def check_keys(graph: Pregel, values: Any, *, is_input: bool = False) -> None:
    """LangGraph drops a key that it does not know."""
    builder = getattr(graph, "builder", None)
    if builder is None or not isinstance(values, Mapping):
        return
    known = builder.schemas[builder.input_schema] if is_input else builder.channels
    if "__root__" not in known and (unknown := [key for key in values if key not in known]):
        raise KitError(f"The graph has no {'input' if is_input else 'key'} {unknown[0]!r}. It has: {', '.join(known)}.")


def text_keys(graph: Pregel) -> set[str]:
    """The keys of the state that are declared as text."""
    kinds = {key: getattr(channel, "typ", None) for key, channel in graph.channels.items()}
    return {key for key, kind in kinds.items() if kind in _TEXT}


def text_fields(schema: Any) -> set[str]:
    """The fields of a context's schema that are declared as text."""
    return {name for name, kind in get_type_hints(schema).items() if kind in _TEXT} if schema else set()


def _has_reducer(graph: Pregel, key: str) -> bool:
    return isinstance(graph.channels.get(key), BinaryOperatorAggregate | DeltaChannel)


def _try_update(graph: Pregel, key: str, state: Any, value: Any) -> None:
    """An edit is stored before it is applied, so one that the reducer refuses would leave the thread unreadable."""
    if _has_reducer(graph, key) and key in state:
        try:
            graph.channels[key].from_checkpoint(state[key]).update([value])  # type: ignore[union-attr]
        except Exception as error:
            raise KitError(f"The reducer of {key!r} does not take {value!r:.200}: {error}") from error
