"""A function that builds a graph from options, such as `build(hops=2, review=False)`."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kit.bridge.catalog import ProgramMismatch
from kit.errors import KitError

Options = dict[str, Any]
Space = Mapping[str, Iterable[Any]]


class CannotBuild(ProgramMismatch):
    """The function does not take these options, or it raised an error."""


class GraphBuilder:
    """Builds each graph once. `as_graph` checks and converts what the function returns."""

    def __init__(self, function: Callable[..., Any], as_graph: Callable[[Any], Any]) -> None:
        self.function, self._as_graph = function, as_graph
        self._built: dict[str, tuple[Any, Any]] = {}

    def needs(self) -> list[str]:
        """The options that have no default."""
        return [name for name, each in _parameters(self.function).items() if each.default is each.empty]

    def __call__(self, options: Options) -> tuple[Any, Any]:
        """What the function returned, and the same as a compiled graph."""
        if (key := json.dumps(options, sort_keys=True)) not in self._built:
            call = f"{_name(self.function)}({in_words(options)})"
            if missing := [name for name in self.needs() if name not in options]:
                raise CannotBuild(
                    f"Expected a compiled graph, a DSPy module or a function that builds one, but {call} needs "
                    f"`{missing[0]}`. Give the graph itself, or the values to try as `space=`."
                )
            try:
                subject = self.function(**copy.deepcopy(options))
                self._built[key] = subject, self._as_graph(subject)
            except Exception as error:
                raise CannotBuild(f"{call} built no graph. {type(error).__name__}: {error}") from error
        return self._built[key]


def checked_space(function: Any, space: Space, start: Options | None = None) -> dict[str, list[Any]]:
    """The values of each option, from the one in use: that of `start`, the function's default or the first listed."""
    if not isinstance(space, Mapping):
        raise KitError(f'`space` must give a list of values for each option, as in {{"hops": [1, 2]}}, not {space!r}.')
    if not is_builder(function):
        raise KitError("With `space`, give the function that builds the graph, in place of the graph that it returns.")
    parameters, checked = _parameters(function), {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    for name, given in space.items():
        if name not in parameters and not takes_any:
            raise KitError(f"{_name(function)} has no option {name!r}. It takes: {', '.join(parameters) or 'none'}.")
        values = [] if isinstance(given, str | Mapping | set) or not isinstance(given, Iterable) else list(given)
        if not values:
            raise KitError(f"In `space`, {name!r} needs a list of the values to try, not {given!r}.")
        if unsaved := [value for value in values if not _is_plain(value)]:
            raise KitError(
                f"The value {unsaved[0]!r} of {name!r} cannot be saved as JSON. "
                "Give it a name in `space`, and look the name up in the function."
            )
        default = (start or {}).get(name, parameters[name].default if name in parameters else inspect.Parameter.empty)
        checked[name] = list({repr(value): value for value in [default] * _is_plain(default) + values}.values())
    return checked


def with_defaults(function: Any, space: Space) -> Any:
    """The function, made callable with no arguments."""
    return functools.partial(function, **{name: values[0] for name, values in checked_space(function, space).items()})


def built(subject: Any) -> Any:
    """The graph that a function builds by default. Anything else is returned as it is."""
    return GraphBuilder(subject, lambda graph: graph)({})[0] if is_builder(subject) else subject


def is_builder(subject: Any) -> bool:
    return inspect.isroutine(subject) or isinstance(subject, functools.partial)


def in_words(options: Options) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.items()
    return {name: each for name, each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _name(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", "The function")


def _is_plain(value: Any) -> bool:
    """Whether it comes back from a file as it is. A tuple or an enum would not."""
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except TypeError, ValueError:
        return False
