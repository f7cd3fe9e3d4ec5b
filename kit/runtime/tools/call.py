"""One call of a tool, from its raw arguments to its result."""

import asyncio
import contextvars
import inspect
import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from kit import context
from kit.errors import Halt, KitError
from kit.private.langgraph.tasks import current_task
from kit.runtime.loop import is_running, users_loop, wait_for_users
from kit.runtime.tools.arguments import Arguments, InvalidArguments
from kit.runtime.tools.attempt import current_attempt, pack
from kit.runtime.tools.declarations import note_call, require_declared, stand_in_for
from kit.runtime.tools.effects import Effect
from kit.runtime.tools.failures import Failure, ToolError, failure, failure_from, lost_contact
from kit.runtime.tools.running import inside_call, is_async, running_call

logger = logging.getLogger(__name__)
_NOT_YET = object()
_LEASE_WITHOUT_TIMEOUT = 3600
_LEASE_MARGIN = 5


@dataclass(frozen=True)
class Spec:
    name: str
    function: Callable[..., Any]
    arguments: Arguments
    once: bool
    approve: bool
    stand_in: Callable[..., Any] | None
    timeout: float | None
    max_output: int | None


def effect_key() -> str:
    """The running `once` call's key. A retry or a resume keeps it, so pass it on as an idempotency key."""
    if key := running_call().effect_key:
        return key
    raise KitError("effect_key() works only inside a tool made with once=True or approve=True.")


class Call:
    def __init__(self, spec: Spec, given: dict[str, Any]) -> None:
        self._spec, self._given, self._function = spec, given, spec.function
        self._attempt = current_attempt()
        self._key = self._attempt.name_call(spec.name, given) if self._attempt else ""
        self._effect: Effect | None = None
        self._values: dict[str, Any] = {}
        self._used: list[str] = []

    def run(self) -> Any:
        result = self._prepare()
        while result is _NOT_YET and (result := self._begin()) is _NOT_YET:
            # Even with no timeout, an async function needs a thread: this one may have a loop of its own.
            outcome = self._start(inline=self._spec.timeout is None and not is_async(self._function))
            try:
                wait([outcome], self._spec.timeout)
            except BaseException as stop:
                self._cut_off(stop)
                raise
            result = self._conclude(outcome)
        return self._reported(result)

    async def arun(self) -> Any:
        result = self._prepare()
        while result is _NOT_YET and (result := await self._off_loop(self._begin)) is _NOT_YET:
            outcome: Future[Any] = Future() if is_async(self._function) else self._start(inline=False)
            try:
                await (self._await_body(outcome) if is_async(self._function) else self._await_thread(outcome))
            except BaseException as stop:
                self._cut_off(stop)
                raise
            result = await self._off_loop(self._conclude, outcome)
        return self._reported(result)

    def _reported(self, result: Any) -> Any:
        if (row := context.current().row) and row.on_tool_result:
            row.on_tool_result(self._spec.name, self._given, result)
        return result

    def _prepare(self) -> Any:
        spec = self._spec
        if row := context.current().row:
            note_call(row, spec.name, dict(self._given))
        try:
            self._values = spec.arguments.validate(self._given)
        except InvalidArguments as problem:
            return failure("invalid_arguments", f"{problem}. Correct the arguments and call again.")
        self._context = spec.arguments.from_context()
        if row and (stand_in := self._stand_in(row)):
            self._function = stand_in
        elif not spec.once:
            pass
        elif row and self._attempt is None and not spec.approve:
            pass  # a row that cannot be resumed has nothing to repeat
        elif self._attempt is None or (self._attempt.task.saves_only_at_exit and not row):
            raise KitError(f"The tool {spec.name} must run only once, but {_missing_guarantee()}")
        else:
            self._effect = Effect(self._attempt, self._key, spec.name, self._given, spec.arguments.validate)
        return _NOT_YET

    def _stand_in(self, row: context.RunningRow) -> Callable[..., Any] | None:
        spec = self._spec
        if given := stand_in_for(row, spec.name, spec.arguments.schema["properties"]):
            return given.as_function(injected=self._context)
        if spec.once and spec.stand_in and spec.name not in row.real_tools:
            return spec.stand_in
        require_declared(row, spec.name, harmless=not spec.once)
        return None

    def _begin(self) -> Any:
        """The result that an earlier attempt got, if any."""
        if self._attempt is None:
            return _NOT_YET
        if entry := self._attempt.recall(self._key):
            return self._attempt.unpack(entry)
        if self._effect:
            seconds = (self._spec.timeout or _LEASE_WITHOUT_TIMEOUT) + _LEASE_MARGIN
            record = self._effect.begin(approve=self._spec.approve, context=self._context, seconds=seconds)
            if record["state"] == "done":
                return self._attempt.unpack(record)
            self._values = self._spec.arguments.validate(self._given | record["edits"])
        return _NOT_YET

    def _body(self) -> Any:
        return self._function(**self._values, **self._context)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        unrecorded = uuid.uuid4().hex if self._spec.once else ""
        with (
            inside_call(name=self._spec.name, effect_key=self._effect.key if self._effect else unrecorded),
            self._attempt.inside(self._key, self._used) if self._attempt else nullcontext(),
        ):
            yield

    def _start(self, *, inline: bool) -> Future[Any]:
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        # A caller that blocks the shared loop cannot wait for it.
        finish: Any = asyncio.run if is_async(self._function) and is_running(users_loop()) else wait_for_users

        def work() -> None:
            try:
                with self._scope():
                    value = self._body()
                    if inspect.isawaitable(value):
                        value = finish(asyncio.wait_for(value, self._spec.timeout))
                outcome.set_result(value)
            except BaseException as error:
                outcome.set_exception(error)

        if inline:
            contextvars.copy_context().run(work)
        else:  # a daemon, so that a call which never returns cannot hold the process open
            threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        return outcome

    async def _await_thread(self, outcome: Future[Any]) -> None:
        finished: Future[None] = Future()
        finished.set_running_or_notify_cancel()
        outcome.add_done_callback(lambda _: finished.set_result(None))
        await asyncio.wait([asyncio.wrap_future(finished)], timeout=self._spec.timeout)

    async def _await_body(self, outcome: Future[Any]) -> None:
        async def work() -> None:
            try:
                with self._scope():
                    outcome.set_result(await self._body())
            except (Exception, Halt) as error:
                outcome.set_exception(error)

        task = asyncio.ensure_future(work())
        try:
            await asyncio.wait([task], timeout=self._spec.timeout)
        finally:
            task.cancel()

    async def _off_loop(self, step: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.to_thread(step, *args) if self._effect else step(*args)

    def _conclude(self, outcome: Future[Any]) -> Any:
        """The result, or `_NOT_YET` when the effect has become unknown."""
        late = not outcome.done()
        error = TimeoutError(f"no result after {self._spec.timeout} seconds") if late else outcome.exception()
        if error is None:
            return self._keep(outcome.result())
        if isinstance(error, GraphBubbleUp | KitError) or not isinstance(error, Exception):
            self._cut_off(error)
            raise error
        if self._effect and lost_contact(error):
            self._cut_off(error)
            outcome.add_done_callback(self._keep_late_result)
            return _NOT_YET
        if not isinstance(error, ToolError):
            logger.warning("The tool %s failed: %s", self._spec.name, failure_from(error)["message"])
        return self._keep(failure_from(error))

    def _cut_off(self, error: BaseException) -> None:
        if self._effect and isinstance(error, GraphBubbleUp):
            self._effect.release()
        elif self._effect:
            self._effect.lose(failure_from(error)["message"])
        if self._attempt and isinstance(error, GraphInterrupt):
            self._attempt.pause()

    def _keep(self, value: Any) -> Any:
        if self._attempt is None:
            return value
        entry = pack(self._attempt.task.saver, value, self._used)
        if self._effect and not (isinstance(value, Failure) and value["retryable"]):
            self._effect.finish(entry)
            return value
        if self._effect:
            self._effect.release()
        if entry["exact"]:
            self._attempt.note(self._key, lambda: entry)
        return value

    def _keep_late_result(self, outcome: Future[Any]) -> None:
        if outcome.exception() is None:
            self._keep(outcome.result())


def _missing_guarantee() -> str:
    task = current_task()
    if task is None:
        return "it was called outside a graph's node, where nothing records it. In a test, call its .function."
    if not task.saver:
        return 'the graph has no checkpointer. Compile it with checkpointer=kit.checkpointer("threads.db").'
    if task.saves_only_at_exit:
        return 'durability="exit" saves nothing before a crash. Use "async" (the default) or "sync".'
    return f"{type(task.saver).__name__} cannot record effects. Use kit.checkpointer(...), which opens the same data."
