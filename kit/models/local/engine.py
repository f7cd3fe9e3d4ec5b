"""The local model as a DSPy model. Nothing is downloaded or loaded until a call misses the cache."""

import asyncio
import json
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dspy
from dspy import lm15

from kit.models import gateway, waiting
from kit.models.failures import ModelSetupError
from kit.models.local import weights
from kit.models.local.finetuning import LocalProvider
from kit.models.local.runtime import DEFAULT_MAX_TOKENS, check_supported, runtime_for
from kit.models.local.server import exiting
from kit.models.local.timing import timed
from kit.models.local.trained import Training, sha256_of
from kit.models.prices import FREE
from kit.models.short import ShortAdapter
from kit.private.dspy.providers import engine_of

# Part of the cache key. Raise it when the same request would get another reply.
_DECODING_VERSION = 2
DEFAULT_CONTEXT = 8192


def local_lm(name: str = "", *, context: int | None = None, **settings: Any) -> dspy.LM:
    if context is not None and (not isinstance(context, int) or context < 256):
        raise ModelSetupError(f"context={context!r} needs a number of tokens, 256 or more.")
    settings = {"max_tokens": DEFAULT_MAX_TOKENS, "num_retries": 0, **settings}
    return LocalLM(**_serving(weights.checked_source(name or weights.DEFAULT_MODEL), context), **settings)


def _serving(source: str, context: int | None) -> dict[str, Any]:
    training = Training.of(Path(source))
    context = context or (training.context if training else DEFAULT_CONTEXT)
    return {
        "model": "local/" + Path(source).name.removesuffix(".gguf"),
        "engine": LocalEngine(source, context),
        "async_engine": AsyncLocalEngine(source, context),
    }


class LocalLM(dspy.LM):
    """DSPy names a trained model by copying its base with `model=`, so here that changes the weights too."""

    def infer_provider(self) -> dspy.Provider:
        engine = engine_of(self)
        return LocalProvider(engine.source, engine.context)

    def copy(self, **changes: Any) -> LocalLM:
        if not (model := changes.get("model", "")).endswith(".gguf"):
            return super().copy(**changes)
        twin = super().copy(**changes | _serving(weights.checked_source(model), engine_of(self).context))
        twin.provider = twin.infer_provider()
        return twin

    @property
    def hub_id(self) -> str | None:
        """The name from which `kit.lm` would make this very model on any machine."""
        engine = engine_of(self)
        is_plain = engine.context == DEFAULT_CONTEXT and not hasattr(self, "kit_adapter")
        return engine.source if is_plain and not Path(engine.source).is_absolute() else None

    @property
    def trained_from(self) -> str | None:
        return (training := engine_of(self).training) and training.base_name

    @property
    def trained_file(self) -> Path | None:
        return Path(engine_of(self).source) if self.trained_from else None

    @property
    def weights_digest(self) -> str | None:
        return sha256_of(file) if (file := self.trained_file) else None


class _Local:
    supports_response_schema = True
    supported_params = frozenset({"response_format", "temperature", "max_tokens", "top_p", "top_k", "seed", "stop"})
    price = FREE
    wants_seed = True
    default_temperature = 0
    # Requests are answered in turn. A second worker keeps the model busy while the first runs the rest of its row.
    suggested_workers = 2

    def __init__(self, source: str, context: int) -> None:
        self.source, self.context = source, context
        self.training = Training.of(Path(source))
        self.kit_adapter = None if self.training and self.training.dspy_format else ShortAdapter()
        version = sha256_of(Path(source)) if self.training else weights.version_of(source)  # Wherever it is saved.
        self.cache_identity = f"llama.cpp-{_DECODING_VERSION}-{context}-{version}"

    def dump_state(self) -> dict[str, Any]:
        return {"source": self.source, "context": self.context}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> _Local:
        return cls(**state)

    def _start(self, request: lm15.Request, deliver: Callable[[Any], object]) -> threading.Event:
        """Answer on a thread, so that a slow reader never holds the model. Set the event to abandon the reply."""
        check_supported(request)
        if exiting.is_set():
            raise ModelSetupError("The local model has stopped, because the process is exiting.")
        abandoned, report = threading.Event(), gateway.work_reporter()

        def answer() -> None:
            try:
                for event in timed(runtime_for(self.source, self.context).answer(request, abandoned), report):
                    deliver(event)
            except Exception as error:
                if not exiting.is_set():  # only a daemon thread is still waiting, and it would print a traceback
                    deliver(error)

        threading.Thread(target=answer, name="kit-local-model", daemon=True).start()
        return abandoned


class LocalEngine(_Local):
    def complete(self, request: lm15.Request) -> lm15.Response:
        return _response(request, list(self.stream(request)))

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        abandoned = self._start(request, events.put)
        try:
            event = None
            while event is None:
                with _queueing(), suppress(queue.Empty):
                    event = _checked(events.get(timeout=waiting.STEP_SECONDS))
            while event.type != "end":
                yield event
                event = _checked(events.get())
            yield event
        finally:
            abandoned.set()


class AsyncLocalEngine(_Local):
    async def complete(self, request: lm15.Request) -> lm15.Response:
        return _response(request, [event async for event in self.stream(request)])

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        events: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Any) -> None:
            with suppress(RuntimeError):  # the loop closed after the call was cancelled
                loop.call_soon_threadsafe(events.put_nowait, event)

        abandoned = self._start(request, deliver)
        try:
            event = None
            while event is None:
                with _queueing(), suppress(TimeoutError):
                    async with asyncio.timeout(waiting.STEP_SECONDS):
                        event = await events.get()
            while _checked(event).type != "end":
                yield event
                event = await events.get()
            yield event
        finally:
            abandoned.set()


@contextmanager
def _queueing() -> Iterator[None]:
    """The first event comes when the model is loaded and has answered the requests before this one."""
    since = time.monotonic()
    yield
    waiting.credit(since)


def _checked(event: Any) -> Any:
    if isinstance(event, Exception):
        raise event
    return event


def _response(request: lm15.Request, events: list[Any]) -> lm15.Response:
    deltas = [event.delta for event in events if event.type == "delta"]
    calls = [
        lm15.ToolCallPart(call.id, call.name, json.loads(call.input)) for call in deltas if call.type == "tool_call"
    ]
    message = lm15.Message.assistant(calls or [lm15.TextPart("".join(delta.text for delta in deltas))])
    return lm15.Response(None, request.model, message, events[-1].finish_reason, events[-1].usage)
