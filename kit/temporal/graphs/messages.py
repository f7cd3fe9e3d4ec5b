"""Giving messages their ids before a reducer does. Its ids are random, so a replay of the history would get others."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.graph import StateGraph
from langgraph.types import Command, Overwrite
from pydantic import BaseModel


def message_keys(builder: StateGraph[Any]) -> set[str]:
    """The keys whose reducer also takes messages as text, tuples and dicts."""

    def reducer_name(channel: Any) -> str:
        reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
        return f"{getattr(reducer, '__module__', '')}.{getattr(getattr(reducer, 'func', reducer), '__name__', '')}"

    ours = {key: reducer_name(channel) for key, channel in builder.channels.items()}
    return {key for key, name in ours.items() if name.startswith(("langgraph.", "functools.")) and "messages" in name}


def with_ids(update: Any, keys: Collection[str], new_id: Callable[[], str]) -> Any:
    """`update` is a graph's input or what a node returned."""

    def identified(value: Any, is_messages: bool) -> Any:
        if isinstance(value, Overwrite):
            return Overwrite(identified(value.value, is_messages))
        if is_messages and value is not None:
            value = convert_to_messages(value if isinstance(value, list) else [value])
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, BaseMessage) and item.id is None:
                item.id = new_id()
        return value

    if isinstance(update, Command):
        return replace(update, update=with_ids(update.update, keys, new_id))
    if isinstance(update, dict):
        return {key: identified(update[key], key in keys) for key in update}
    if isinstance(update, list | tuple) and any(isinstance(each, Command) for each in update):
        return [with_ids(each, keys, new_id) for each in update]
    if isinstance(update, BaseModel) and not isinstance(update, BaseMessage):
        for _, value in update:
            identified(value, False)
    return identified(update, "__root__" in keys)
