"""A served run as a row's inputs, and its output as a label."""

from collections.abc import Collection, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages

from kit.evaluation.conversations.transcript import as_messages
from kit.evaluation.formats.common import is_blank
from kit.evaluation.graders.fields import MISSING, last_text, lookup
from kit.evaluation.traces.columns import PAUSE_ANSWERS, THREAD_STATE
from kit.tracking.served_runs import ServedRun

TOOL_FIELDS = ("tool_calls", "tool_calls.name", "tool_calls.args")


def inputs_of(run: ServedRun, labelled: Collection[str], chosen: Collection[str] | None) -> dict[str, Any]:
    """Enough to run the turn again on an empty thread. `labelled` are the state keys that the labels are for."""
    given = dict(run.inputs) if isinstance(run.inputs, Mapping) else {"input": run.inputs}
    # A list may have been added to the thread's own.
    inputs = {name: run.state[name] if _is_list(run.state.get(name)) else value for name, value in given.items()}
    if "messages" in given:
        history = run.state.get("messages") or _up_to_the_user(lookup(run.outputs, "messages")) or given["messages"]
        inputs["messages"] = _portable(history)
    # A state with defaults shows the output's key among the inputs, still empty.
    inputs = {name: value for name, value in inputs.items() if not (name in labelled and _is_empty(value))}
    if chosen is not None:
        inputs = {name: value for name, value in inputs.items() if name in chosen}
    carried = {name: value for name, value in run.state.items() if name not in given and not _is_empty(value)}
    replayed = {THREAD_STATE: run.thread and carried, PAUSE_ANSWERS: run.answers}
    return inputs | {name: value for name, value in replayed.items() if value}


def field_of(outputs: Any, field: str) -> Any:
    """The value at a path of the final state or of its structured response, or `MISSING`."""
    found = lookup(outputs, field) if isinstance(outputs, Mapping) else MISSING
    if found is MISSING and field in TOOL_FIELDS and (messages := _messages(lookup(outputs, "messages"))):
        turn = messages[len(_up_to_the_user(messages)) :]
        calls = [{"name": c["name"], "args": c["args"]} for m in turn for c in getattr(m, "tool_calls", ())]
        return [call[field.partition(".")[2]] for call in calls] if "." in field else calls
    if found is MISSING and isinstance(outputs, Mapping):
        found = lookup(outputs, f"structured_response.{field}")
    messages = _messages(found) if field == "messages" else []
    return str(messages[-1].text) if messages else last_text(found)


def _messages(value: Any) -> list[BaseMessage]:
    return [] if value is MISSING or value is None else as_messages(value)


def _up_to_the_user(value: Any) -> list[BaseMessage]:
    messages = _messages(value)
    return messages[: max((index + 1 for index, each in enumerate(messages) if each.type == "human"), default=0)]


def _portable(history: Any) -> Any:
    """Roles and contents, without the ids and token counts that would make equal conversations differ."""
    if not (messages := _messages(history)):
        return history
    bare = [AIMessage(str(m.text), tool_calls=m.tool_calls) if isinstance(m, AIMessage) else m for m in messages]
    turns: Any = convert_to_openai_messages(bare)
    ids: dict[str, str] = {}
    for turn in turns:
        turn.pop("id", None)
        for holder, key in [*((call, "id") for call in turn.get("tool_calls", ())), (turn, "tool_call_id")]:
            if key in holder:
                holder[key] = ids.setdefault(holder[key], f"call{len(ids):05}")  # Mistral wants nine characters.
    return turns


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {})
