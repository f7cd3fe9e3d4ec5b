"""Puts every call of a LangChain tool to a guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, Tool
from pydantic import Field

from kit.private.patching import patch
from kit.private.tools import Guard, StandIn, wrap_in_all_subclasses

_BUILT_ON_INVOKE = ("batch", "abatch", "batch_as_completed", "abatch_as_completed", "stream", "astream")


def guard_tools(guard: Guard) -> None:
    patch(BaseTool, "_to_args_and_kwargs", takes=["tool_input", "tool_call_id"])  # Only checked: stand-ins use them.
    patch(BaseTool, "_filter_injected_args", takes=["tool_input"])

    @contextmanager
    def checked(tool: BaseTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[BaseTool | None]:
        given = args[0] if args else kwargs.get("input", kwargs.get("tool_input", kwargs))
        if isinstance(given, dict):
            given = tool._filter_injected_args(given["args"] if given.get("type") == "tool_call" else given)
        with guard.call(tool.name, given, tool.args) as stand_in:
            yield _StandInTool.replacing(tool, stand_in) if stand_in else None

    def sync(name: str, method: Any, tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        if not guard.watches(tool):
            return method(tool, *args, **kwargs)
        with checked(tool, args, kwargs) as other:
            if other and name == "__call__":
                whole = args and isinstance(args[0], dict)
                return other.invoke(args[0] if whole else dict(zip(tool.args, args, strict=False)) | kwargs)
            return getattr(other, name)(*args, **kwargs) if other else method(tool, *args, **kwargs)

    async def awaited(name: str, method: Any, tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        if not guard.watches(tool):
            return await method(tool, *args, **kwargs)
        with checked(tool, args, kwargs) as other:
            return await (getattr(other, name)(*args, **kwargs) if other else method(tool, *args, **kwargs))

    def through_invoke(name: str, method: Any, tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        stopped = guard.watches(tool) and not guard.is_real(tool.name)
        return (getattr(Runnable, name) if stopped else method)(tool, *args, **kwargs)

    wrappers = {"invoke": sync, "run": sync, "__call__": sync, "ainvoke": awaited, "arun": awaited}
    wrap_in_all_subclasses(BaseTool, wrappers | dict.fromkeys(_BUILT_ON_INVOKE, through_invoke))


class _StandInTool(BaseTool):
    """Reads its input, reports to callbacks and wraps its result as the real tool would."""

    real: Any = Field(exclude=True)
    stand_in: Any = Field(exclude=True)

    @classmethod
    def replacing(cls, tool: BaseTool, stand_in: StandIn) -> BaseTool:
        fields = {name: getattr(tool, name) for name in BaseTool.model_fields}
        return cls.model_construct(**fields, real=tool, stand_in=stand_in)

    @property
    def args(self) -> dict[str, Any]:
        return self.real.args

    def _filter_injected_args(self, tool_input: dict[str, Any]) -> dict[str, Any]:
        return self.real._filter_injected_args(tool_input)

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        positional, named = self.real._to_args_and_kwargs(tool_input, tool_call_id)
        named = dict(zip(self.args, positional, strict=False)) | named
        args = named if isinstance(self.real, Tool) else self._filter_injected_args(named)
        return (args, {name: value for name, value in named.items() if name not in args}), {}

    def _run(self, args: dict[str, Any], injected: dict[str, Any]) -> Any:
        return self._response(self.stand_in.run(args, injected))

    async def _arun(self, args: dict[str, Any], injected: dict[str, Any]) -> Any:
        return self._response(await self.stand_in.arun(args, injected))

    def _response(self, result: Any) -> Any:
        lacks_artifact = self.response_format == "content_and_artifact" and not isinstance(result, tuple)
        return (result, None) if lacks_artifact else result
