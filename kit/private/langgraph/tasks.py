"""What durable tools need from inside LangGraph: the running task and its counters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as keys
from langgraph._internal._config import patch_configurable
from langgraph._internal._runnable import coerce_to_runnable
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.pregel import _retry
from langgraph.pregel._algo import LazyAtomicCounter

from kit.private.patching import patch

_COUNTERS = ("interrupt_counter", "subgraph_counter", "call_counter")


@dataclass(frozen=True)
class Task:
    """One attempt at one node."""

    settings: dict[str, Any]
    metadata: dict[str, Any]

    @property
    def saver(self) -> Any:
        return self.settings.get(keys.CONFIG_KEY_CHECKPOINTER)

    @property
    def thread_id(self) -> str:
        return str(self.settings.get("thread_id", ""))

    @property
    def namespace(self) -> str:
        """Holds the ids of this task and its parents, which a retry or a resume keeps."""
        return self.settings[keys.CONFIG_KEY_CHECKPOINT_NS]

    @property
    def position(self) -> tuple[str, Any]:
        """The node, and which of the step's `Send`s this is."""
        return self.metadata["langgraph_node"], self.metadata["langgraph_path"]

    @property
    def checkpoints(self) -> dict[str, str]:
        """The checkpoint that each enclosing graph started its step from, by namespace."""
        # A `@task` lists its caller's checkpoint again, under a namespace where nothing is stored.
        places = sorted(self.settings[keys.CONFIG_KEY_CHECKPOINT_MAP].items(), reverse=True)
        outermost = {checkpoint: namespace for namespace, checkpoint in places}
        return {namespace: checkpoint for checkpoint, namespace in outermost.items()}

    @property
    def saves_only_at_exit(self) -> bool:
        return self.settings.get(keys.CONFIG_KEY_DURABILITY) == "exit"

    @property
    def answers(self) -> dict[str, Any]:
        """What this very invocation was resumed with, by request id. LangGraph never stores these."""
        return self.settings.get(keys.CONFIG_KEY_RESUME_MAP) or {}

    @property
    def scratch(self) -> dict[str, Any]:
        """A dict that lives as long as this run of the task. The scratchpad has slots; its closure does not."""
        return vars(self._scratchpad.get_null_resume)

    @property
    def attempt(self) -> int:
        return self.settings[keys.CONFIG_KEY_RUNTIME].execution_info.node_attempt

    @property
    def _scratchpad(self) -> PregelScratchpad:
        return self.settings[keys.CONFIG_KEY_SCRATCHPAD]

    @contextmanager
    def counting(self, used: list[str]) -> Iterator[None]:
        """List each interrupt, subgraph and task started in this block. LangGraph knows them only by their order."""

        def counter(name: str) -> Callable[[], int]:
            def take() -> int:
                used.append(name)
                return getattr(self._scratchpad, name)()

            return take

        counters: dict[str, Any] = {name: counter(name) for name in _COUNTERS}
        changes = {keys.CONFIG_KEY_SCRATCHPAD: replace(self._scratchpad, **counters)}
        token = var_child_runnable_config.set(patch_configurable(var_child_runnable_config.get(), changes))
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def skip(self, used: list[str]) -> None:
        """Step over what a replayed call had started, so that later calls keep their places."""
        for name in used:
            getattr(self._scratchpad, name)()


def as_runnable(node: Any) -> Runnable[Any, Any]:
    """As `add_node` would take it, so that it still gets its `runtime` or `config`."""
    return coerce_to_runnable(node, name=None, trace=False)


def current_task() -> Task | None:
    config = var_child_runnable_config.get() or {}
    settings = config.get("configurable", {})
    return Task(settings, config.get("metadata", {})) if keys.CONFIG_KEY_SCRATCHPAD in settings else None


def resume_children_on_retry(applies: Callable[[Task], bool]) -> None:
    """A retried node starts its subgraphs and tasks afresh, under new ids. Where it `applies`, they go on instead."""

    @patch(_retry, "patch_configurable", takes=["config", "patch"])
    def noticing_retries(original: Any, config: RunnableConfig, changes: dict[str, Any]) -> RunnableConfig:
        task = Task(config.get("configurable", {}), config.get("metadata", {}))
        if changes.keys() == {keys.CONFIG_KEY_RESUMING} and applies(task):
            for name in _COUNTERS:  # in place, since LangGraph holds several scratchpads
                LazyAtomicCounter.__init__(getattr(task._scratchpad, name))
        return original(config, changes)
