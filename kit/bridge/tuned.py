"""A LangGraph graph that sends a program's prompts."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any, ClassVar

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from kit.bridge.binding import Binding, Scope, active
from kit.bridge.catalog import ProgramMismatch
from kit.errors import Halt
from kit.private.langgraph.node_path import current_namespace, namespace_in, node_path

_END = object()


class Tuned(Pregel):
    """Mixed into the graph's own class. Every way to run a graph goes through one of these four methods."""

    # On the class, so that they survive `copy` and `with_config`, which rebuild the instance.
    kit_binding: ClassVar[Binding]
    kit_program: ClassVar[Any]
    untuned_class: ClassVar[type]

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        scope = self._open_scope(config)
        chunks: Any = super().stream(input, config, **options)
        with closing(chunks):
            while True:
                # Entered for each chunk, so that the code which reads the stream stays outside.
                with scope:
                    chunk = next(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        scope = self._open_scope(config)
        chunks: Any = super().astream(input, config, **options)
        async with aclosing(chunks):
            while True:
                with scope:
                    chunk = await anext(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    def bulk_update_state(self, config: RunnableConfig, *args: Any, **options: Any) -> RunnableConfig:
        with self._open_scope(config):
            return super().bulk_update_state(config, *args, **options)

    async def abulk_update_state(self, config: RunnableConfig, *args: Any, **options: Any) -> RunnableConfig:
        with self._open_scope(config):
            return await super().abulk_update_state(config, *args, **options)

    def _open_scope(self, config: RunnableConfig | None) -> "_Entered":
        namespace = namespace_in((config or {}).get("metadata")) or current_namespace()
        return _Entered(Scope(self.kit_binding, len(node_path(namespace)), outer=active.get()))


def tune(graph: Pregel, binding: Binding, program: Any, fingerprint: str) -> Pregel:
    """A twin of `graph` that shares its nodes, checkpointer and store."""
    own = type(graph)
    attributes = {"kit_binding": binding, "kit_program": program, "untuned_class": own}
    twin = copy.copy(graph)
    twin.__class__ = type(own.__name__, (Tuned,) if own is Pregel else (Tuned, own), attributes)
    config = graph.config or {}
    twin.config = {**config, "metadata": {**config.get("metadata", {}), "kit_program": fingerprint}}
    return twin


def untune(graph: Tuned) -> Pregel:
    twin = copy.copy(graph)
    twin.__class__ = graph.untuned_class
    return twin


class _Entered:
    """A class, and made once a run, since a stream enters it for every chunk."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = active.set(self._scope)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        active.reset(self._token)
        if isinstance(error, Halt) and isinstance(error.error, ProgramMismatch) and self._scope.outer is None:
            raise error.error from None
