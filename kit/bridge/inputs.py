"""A row's inputs as the graph or module declares them, so that a CSV file gives the same run as JSON."""

import dataclasses
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import dspy
from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict
from langgraph.graph import START, add_messages
from langgraph.pregel import Pregel
from pydantic import BaseModel, ValidationError

from kit.bridge.cells import Cell, CellType, written_value
from kit.errors import KitError
from kit.values import signature_of

_ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool")
_OPENS_A_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|additional_kwargs)["']\s*:""")


class _Field(NamedTuple):
    type: CellType
    required: bool = True
    checked: bool = True  # False where the user's own code may make sense of other text.
    turns: Callable[[list[Any]], list[Any]] | None = None  # For a conversation, puts its turns in the declared form.


def typed_inputs(subject: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What to run a graph or a DSPy module on. A lone column that a chat graph has no key for is the user's message."""
    fields = _input_fields(subject)
    chat = fields.get("messages")
    if chat and chat.turns and len(inputs) == 1:
        ((name, value),) = inputs.items()
        if name not in fields and name not in _label_fields(subject) and isinstance(value, str | int | float | list):
            turns = _turns(name, value if isinstance(value, list) else str(value))
            return {"messages": chat.turns(turns or [_user(value)])}
    typed = _converted(fields, inputs)
    for name, value in typed.items():
        if isinstance(value, str) and name in fields and (turns_of := fields[name].turns):
            typed[name] = turns_of([_user(value)] if value.strip() else [])
    return typed


def typed_example(subject: Any, example: dspy.Example) -> dspy.Example:
    """The example with its cells converted, under their own names, for metrics and demos to read.

    A label that is a key of the state becomes what a JSON file would hold. One that does not fit stays text, since it
    may be a worked solution or a list of right answers.
    """
    given = dict(example.inputs().items())
    inputs, fields = _converted(_input_fields(subject), given), _label_fields(subject)
    values = {name: inputs.get(name, value) for name, value in example.items() if name in inputs or name not in given}
    for name, value in values.items():
        if name not in given and isinstance(value, str) and name in fields and not fields[name].turns:
            with suppress(ValueError):
                values[name] = fields[name].type.read(value)
    if len(values) == len(example) and all(value is example[name] for name, value in values.items()):
        return example
    return type(example)(values).with_inputs(*inputs)


def _converted(fields: Mapping[str, _Field], inputs: Mapping[str, Any]) -> dict[str, Any]:
    typed = {}
    for name, value in inputs.items():
        field = fields.get(name)
        if field is None:
            typed[name] = str(value) if isinstance(value, Cell) else value
        elif field.turns:
            turns = _turns(name, value, texts=True)
            typed[name] = field.turns(turns) if turns else [] if value == "[]" else value
        elif field.required or not isinstance(value, Cell) or value.strip():
            typed[name] = _value(name, value, field)
        elif field.type.optional or field.type.takes_text:
            typed[name] = field.type.read(value)
    return typed


def _value(name: str, value: Any, field: _Field) -> Any:
    try:
        return field.type.build(field.type.read(value) if isinstance(value, str) else value)
    except ValueError as error:
        if not isinstance(value, str):
            return value
        if not field.checked:
            return str(value)
        problem = error.errors()[0] if isinstance(error, ValidationError) else None
        detail = f" ({'.'.join(map(str, problem['loc']))}: {problem['msg']})" if problem and problem["loc"] else ""
        held = f"holds {value!r:.80}" if value.strip() else "is empty"
        raise KitError(
            f"The column {name!r} {held}, but its type is {field.type}{detail}. {field.type.mend}, or change the type."
        ) from None


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content if isinstance(content, list) else str(content)}


def _turns(name: str, value: Any, *, texts: bool = False) -> list[Any] | None:
    """The turns, if the value is a conversation or one written into a cell. With `texts`, a turn may be bare text."""
    parsed = written_value(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    if isinstance(parsed, str) and _OPENS_A_CONVERSATION.match(parsed):
        raise KitError(f"The column {name!r} holds a conversation that is not valid JSON: {value!r:.80}. Complete it.")
    turns = parsed if isinstance(parsed, list) else [parsed] if isinstance(parsed, Mapping) else []
    if turns and all(_is_turn(turn) or (texts and isinstance(turn, str)) for turn in turns):
        return [_restored(turn) for turn in turns]
    return None


def _is_turn(turn: Any) -> bool:
    if isinstance(turn, Mapping):
        return turn.get("role", turn.get("type")) in _ROLES and ("content" in turn or "tool_calls" in turn)
    return isinstance(turn, BaseMessage) or (isinstance(turn, list | tuple) and len(turn) == 2 and turn[0] in _ROLES)


def _restored(turn: Any) -> Any:
    """JSON turns a pair into a list, and a message into a dict of its fields."""
    if isinstance(turn, Mapping) and "role" not in turn and "additional_kwargs" in turn:
        return messages_from_dict([{"type": turn["type"], "data": turn}])[0]
    return tuple(turn) if isinstance(turn, list) else turn


def _input_fields(subject: Any) -> Mapping[str, _Field]:
    if (graph := _graph(subject)) is None:
        return _module_fields(subject, "input_fields")
    if builder := getattr(graph, "builder", None):
        return _schema_fields(builder.input_schema)
    return _schema_fields(getattr(graph.channels.get(START), "UpdateType", None))


def _label_fields(subject: Any) -> Mapping[str, _Field]:
    if (graph := _graph(subject)) is None:
        return _module_fields(subject, "output_fields")
    schemas = getattr(getattr(graph, "builder", None), "schemas", ())
    return {name: field for schema in schemas for name, field in _schema_fields(schema).items()}


def _graph(subject: Any) -> Pregel | None:
    graph = subject if isinstance(subject, Pregel) else getattr(subject, "source", None)
    return graph if isinstance(graph, Pregel) else None


@lru_cache(maxsize=256)
def _schema_fields(schema: Any) -> dict[str, _Field]:
    if not isinstance(schema, type):
        return {}
    hints, checked = _hints(schema), True
    optional = set(getattr(schema, "__optional_keys__", ()))
    optional |= {name for name, hint in hints.items() if getattr(get_origin(hint), "_name", None) == "NotRequired"}
    if issubclass(schema, BaseModel):
        hints = {name: hints.get(name, field.annotation) for name, field in schema.model_fields.items()}
        optional = {name for name, field in schema.model_fields.items() if not field.is_required()}
        decorators = schema.__pydantic_decorators__
        checked = not (decorators.field_validators or decorators.model_validators)
    elif dataclasses.is_dataclass(schema):
        parameters = signature_of(schema).parameters.values()
        optional = {parameter.name for parameter in parameters if parameter.default is not parameter.empty}
    return {name: _state_field(name, hint, name not in optional, checked) for name, hint in hints.items()}


def _state_field(name: str, hint: Any, required: bool, checked: bool) -> _Field:
    while get_origin(hint) is not Annotated and getattr(get_origin(hint), "_name", None) in ("Required", "NotRequired"):
        hint = get_args(hint)[0]
    extras, declared = getattr(hint, "__metadata__", ()), CellType(hint)
    items = CellType(next(iter(get_args(declared.options[0])), Any)) if declared.containers == (list,) else None
    if add_messages in extras:
        return _Field(declared, turns=list)
    if items and any(isinstance(kind, type) and issubclass(kind, BaseMessage) for kind in items.classes):
        return _Field(declared, turns=convert_to_messages)
    if items and name == "messages" and (items.classes == [Any] or items.containers == (dict,)):
        return _Field(declared, turns=list)
    # A reducer or a validator of the user's own may take other values than the type that it makes.
    own_code = any(extra is not operator.add and (callable(extra) or hasattr(extra, "func")) for extra in extras)
    return _Field(declared, required, checked and not own_code)


def _module_fields(module: Any, side: str) -> dict[str, _Field]:
    """The annotations of `forward`, and otherwise the types on which the module's signatures agree."""
    if not isinstance(module, dspy.Module):
        return {}
    signatures = tuple(predictor.signature for predictor in module.predictors())
    return _declared_fields(getattr(type(module), "forward", None), signatures, side)


@lru_cache(maxsize=256)
def _declared_fields(forward: Any, signatures: tuple[Any, ...], side: str) -> dict[str, _Field]:
    found: dict[str, list[Any]] = {}
    for signature in signatures:
        for name, field in getattr(signature, side).items():
            found.setdefault(name, []).append(field.annotation)
    own = signature_of(forward).parameters if forward and side == "input_fields" else {}
    agreed = {name: kinds[0] for name, kinds in found.items() if kinds.count(kinds[0]) == len(kinds)}
    fields = {name: _Field(CellType(kind), checked=name not in own) for name, kind in agreed.items()}
    hints = {name: hint for name, hint in _hints(forward).items() if name in own} if own else {}
    return fields | {name: _Field(CellType(hint), own[name].default is own[name].empty) for name, hint in hints.items()}


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return get_type_hints(owner, include_extras=True)
    except NameError, TypeError:  # An annotation names something that is imported only for type checkers.
        return {}
