"""What a model may pass to a tool, and what comes from the run instead."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol, TypeVar, get_origin

import pydantic
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg
from langgraph.config import get_config
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime
from pydantic.json_schema import GenerateJsonSchema

from kit.errors import KitError
from kit.private.langgraph.tasks import current_task
from kit.runtime import schemas
from kit.runtime.tools.values import jsonable

T = TypeVar("T")
_FROM_CONTEXT = "kit: from context"
FromContext = Annotated[T, _FROM_CONTEXT]
"""Marks a parameter that the run's context supplies. The model neither sees nor sets it."""


class InvalidArguments(ValueError):
    pass


class Arguments(Protocol):
    schema: dict[str, Any]

    def validate(self, given: dict[str, Any]) -> dict[str, Any]: ...

    def from_context(self) -> dict[str, Any]: ...


class SchemaArguments:
    """Arguments that only a JSON schema describes, as an MCP server's do."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = {"properties": {}, **schema}

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        values = jsonable(given)
        if problems := schemas.problems(self.schema, values):
            raise InvalidArguments("; ".join(problems))
        return values

    def from_context(self) -> dict[str, Any]:
        return {}


class FunctionArguments:
    """Arguments that a function's signature describes."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        self._injected: list[inspect.Parameter] = []
        fields: dict[str, Any] = {}
        extra: Any = "forbid"
        for parameter in _parameters(function, name):
            if parameter.kind is parameter.VAR_KEYWORD:
                extra = "allow"
            elif _FROM_CONTEXT in getattr(parameter.annotation, "__metadata__", ()):
                self._injected.append(parameter)
            else:
                # Aliases let a parameter have a name that Pydantic reserves, such as `schema` or `_id`.
                aliased = Annotated[parameter.annotation, pydantic.Field(alias=parameter.name)]  # type: ignore[name-defined]
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"field_{len(fields)}"] = (aliased, default)
        try:
            self._model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra=extra), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except pydantic.PydanticUserError as error:
            raise KitError(
                f"A model cannot write one of the parameters of the tool {name}. Give it a JSON-like type, "
                f"or mark it FromContext[...]. {error.message.splitlines()[0]}"
            ) from error

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        if forged := [parameter.name for parameter in self._injected if parameter.name in given]:
            raise InvalidArguments(f"{forged[0]}: not an argument of this tool")
        try:
            parsed = self._model.model_validate(given)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise InvalidArguments("; ".join(problems)) from error
        named = {str(field.alias): getattr(parsed, name) for name, field in self._model.model_fields.items()}
        return named | (parsed.model_extra or {})

    def from_context(self) -> dict[str, Any]:
        return {parameter.name: self._look_up(parameter) for parameter in self._injected}

    def _look_up(self, parameter: inspect.Parameter) -> Any:
        name, value = parameter.name, parameter.default
        if current_task():
            context = get_runtime().context
            value = get_config()["configurable"].get(name, value)
            value = context.get(name, value) if isinstance(context, Mapping) else getattr(context, name, value)
        if value is parameter.empty:
            raise KitError(
                f"The tool {self._name} takes `{name}` from the run's context, which has none. "
                f"Pass context={{{name!r}: ...}} when you invoke the graph, and again when you resume it."
            )
        return value


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    parameters = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise KitError(f"A model passes arguments by name, so the tool {name} cannot take `{parameter}`.")
        if _injected_by_langchain(parameter.annotation):
            raise KitError(
                f"Only LangChain could supply `{parameter.name}` to the tool {name}. Mark it FromContext[...], "
                "or call langgraph's get_runtime() or get_config() in the tool."
            )
        parameters.append(parameter.replace(annotation=Any) if parameter.annotation is parameter.empty else parameter)
    return parameters


def _injected_by_langchain(annotation: Any) -> bool:
    marks = [mark if isinstance(mark, type) else type(mark) for mark in getattr(annotation, "__metadata__", ())]
    kind = get_origin(annotation) or annotation
    return kind in (ToolRuntime, RunnableConfig) or any(issubclass(mark, InjectedToolArg) for mark in marks)
