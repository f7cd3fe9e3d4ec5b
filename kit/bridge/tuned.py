"""A LangGraph graph that sends a program's prompts."""

import copy
import inspect
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any, ClassVar

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel

from kit import context
from kit.bridge.binding import ActiveBinding, Binding
from kit.private.langgraph.node_path import current_namespace, namespace_in, node_path

_END = object()


class Tuned(Pregel):
    """Mixed into the graph's own class. Every way to run a graph goes through one of these methods."""

    # On the class, so that they survive `copy` and `with_config`, which rebuild the instance.
    kit_binding: ClassVar[Binding]
    kit_program: ClassVar[Any]
    kit_context: ClassVar[list[Any]]  # In a list, or a function would become a method.
    untuned_class: ClassVar[type]

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        options["context"] = self._context(input, options.get("context"))
        with self._bound(config):  # Once, and not for each chunk of the stream beneath.
            return untune(self).invoke(input, self._named(config), **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        options["context"] = self._context(input, options.get("context"))
        with self._bound(config):
            return await untune(self).ainvoke(input, self._named(config), **options)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        bound = self._bound(config)
        options["context"] = self._context(input, options.get("context"))
        chunks: Any = super().stream(input, self._named(config), **options)
        with closing(chunks):
            while True:
                # Entered for each chunk, so that the code which reads the stream stays outside.
                with bound:
                    chunk = next(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        bound = self._bound(config)
        options["context"] = self._context(input, options.get("context"))
        chunks: Any = super().astream(input, self._named(config), **options)
        async with aclosing(chunks):
            while True:
                with bound:
                    chunk = await anext(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    def bulk_update_state(self, config: RunnableConfig, *args: Any, **options: Any) -> RunnableConfig:
        with self._bound(config):
            return super().bulk_update_state(config, *args, **options)

    async def abulk_update_state(self, config: RunnableConfig, *args: Any, **options: Any) -> RunnableConfig:
        with self._bound(config):
            return await super().abulk_update_state(config, *args, **options)

    def _named(self, config: RunnableConfig | None) -> RunnableConfig | None:
        """Early in 1.2, LangGraph drops the graph's metadata for a call's, or writes the first thread's id into it."""
        if not config or not (config.get("metadata") or "thread_id" in config.get("configurable", {})):
            return config
        return {**config, "metadata": (self.config or {}).get("metadata", {}) | (config.get("metadata") or {})}

    def _bound(self, config: RunnableConfig | None) -> context.Reentered:
        namespace = namespace_in((config or {}).get("metadata")) or current_namespace()
        active = ActiveBinding(self.kit_binding, len(node_path(namespace)), outer=context.current().binding)
        return context.Reentered(binding=active.follow_callers() if self.kit_binding.needs_callers else active)

    def _context(self, input: Any, given: Any) -> Any:
        [default] = self.kit_context
        if given is not None or not inspect.isroutine(default):
            return default if given is None else given
        return default(input) if isinstance(input, Mapping) else None


def tune(
    graph: Pregel, binding: Binding, saved: Any, config: RunnableConfig | None = None, run_context: Any = None
) -> Pregel:
    """A twin of `graph` that shares its nodes, checkpointer and store. `config` and `run_context` are its defaults."""
    own = type(graph)
    attributes = {"kit_binding": binding, "kit_program": saved, "kit_context": [run_context], "untuned_class": own}
    twin = copy.copy(graph)
    twin.__class__ = type(own.__name__, (Tuned,) if own is Pregel else (Tuned, own), attributes)
    defaults = merge_configs(graph.config, config) if config else graph.config or {}
    twin.config = {**defaults, "metadata": {**defaults.get("metadata", {}), "kit_program": saved.fingerprint()}}
    return twin


def untune(graph: Tuned) -> Pregel:
    twin: Any = object.__new__(graph.untuned_class)
    vars(twin).update(vars(graph))
    return twin
