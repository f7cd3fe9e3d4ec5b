"""One object that is a plain callable, a DSPy tool and a LangChain tool."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic import Field

from kit.errors import KitError
from kit.runtime.tools.arguments import FunctionArguments, SchemaArguments
from kit.runtime.tools.attempt import current_attempt
from kit.runtime.tools.call import Call, Spec
from kit.runtime.tools.failures import Failure
from kit.runtime.tools.outputs import shortened
from kit.runtime.tools.running import is_async
from kit.runtime.tools.values import as_text
from kit.values import signature_of

TIMEOUT = 120.0
MAX_OUTPUT = 8000


class Tool(BaseTool):
    spec: Any = Field(exclude=True, repr=False)

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        *,
        once: bool = False,
        approve: bool = False,
        stand_in: Callable[..., Any] | None = None,
        timeout: float | None = TIMEOUT,
        max_output: int | None = MAX_OUTPUT,
        name: str | None = None,
        description: str | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Self:
        inner = function.func if isinstance(function, partial) else function
        name = name or getattr(inner, "__name__", type(inner).__name__)
        if not callable(function):
            raise KitError(f"kit.tool takes a function, and got a {type(function).__name__}.")
        if stand_in is not None and not callable(stand_in):
            raise KitError(f"The stand_in of the tool {name} must be a function that takes the tool's arguments.")
        if any(limit is not None and not limit > 0 for limit in (timeout, max_output)):
            raise KitError(f"The timeout and max_output of the tool {name} must be above zero, or None for no limit.")
        arguments = FunctionArguments(function, name) if schema is None else SchemaArguments(schema)
        if stand_in and schema is None:
            _check_stand_in(name, function, stand_in)
        return cls(
            name=name,
            description=description or inspect.getdoc(inner) or name.replace("_", " "),
            args_schema=arguments.schema,
            handle_tool_error=True,
            spec=Spec(name, function, arguments, once or approve, approve, stand_in, timeout, max_output),
        )

    @property
    def function(self) -> Callable[..., Any]:
        """The function itself, with none of the guarantees."""
        return self.spec.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it as you would the function: await it if that is async."""
        if is_async(self.function):
            return self.acall(*args, **kwargs)
        return self._for_code(Call(self.spec, self._by_name(args, kwargs)).run())

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        async with _among_siblings():
            return self._for_code(await Call(self.spec, self._by_name(args, kwargs)).arun())

    def answer(self, /, **given: Any) -> Any:
        """The result of a call, as a model should see it."""
        return shortened(Call(self.spec, given).run(), self.spec.max_output)

    async def aanswer(self, /, **given: Any) -> Any:
        async with _among_siblings():
            return await self._aanswer(given)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async with _among_siblings():  # here, since LangChain awaits its callbacks before `_arun`
            return await super().ainvoke(input, config, **kwargs)

    def _run(self, /, **given: Any) -> Any:
        return _for_langchain(self.answer(**given))

    async def _arun(self, /, **given: Any) -> Any:
        return _for_langchain(await self._aanswer(given))

    async def _aanswer(self, given: dict[str, Any]) -> Any:
        return shortened(await Call(self.spec, given).arun(), self.spec.max_output)

    def _for_code(self, value: Any) -> Any:
        # Code that expects a list cannot use a preview in its place.
        return shortened(value, self.spec.max_output) if isinstance(value, str) else value

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.args, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise TypeError(f"{self.name}() takes {', '.join(self.args) or 'no arguments'}, each at most once")
        return named | kwargs

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self  # optimizers copy programs; a tool's connections and locks must stay shared


def _check_stand_in(name: str, function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    names = [each.name for each in signature_of(function).parameters.values() if each.kind != each.VAR_KEYWORD]
    try:
        signature_of(stand_in).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise KitError(f"The stand_in of the tool {name} must take {', '.join(names)} by name: {error}.") from error


def _among_siblings() -> Any:
    attempt = current_attempt()
    return attempt.siblings.join() if attempt else nullcontext()


def _for_langchain(value: Any) -> Any:
    if isinstance(value, Failure):
        raise ToolException(as_text(value))  # becomes a message whose status is "error"
    return value
