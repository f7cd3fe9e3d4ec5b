"""What was said in a conversation and what its tools returned, even where the graph keeps or shows less."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from dspy.utils.callback import BaseCallback
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages

from kit.private.dspy.tool_calls import is_ending
from kit.values import plain

TRANSCRIPT = "transcript"
ROW = "kit_row"  # The input that tells one row from another where a function plays the user.


class Transcript:
    def __init__(self, tools: ToolResults) -> None:
        self._messages: dict[Any, BaseMessage] = {}
        self._echoes: list[tuple[str, str]] = []  # Added here, and still to turn up in the state.
        self._echoed: set[Any] = set()
        self._turn_start = 0
        self._tools = tools

    @property
    def messages(self) -> list[BaseMessage]:
        return list(self._messages.values())

    def begin_turn(self, sent: Iterable[BaseMessage]) -> None:
        self._echoes = []
        for message in sent:
            self._add(message)
            self._echoes.append((message.type, str(message.text)))
        self._turn_start = len(self._messages)

    def read(self, history: Any) -> None:
        """Take what is new from the state's messages. Those that the graph later trims away stay."""
        for position, message in enumerate(as_messages(history)):
            said = (message.type, str(message.text))
            if (key := message.id or (position, *said)) in self._echoed:
                continue
            if key not in self._messages and said in self._echoes:
                self._echoes.remove(said)
                self._echoed.add(key)
            else:
                self._messages[key] = message

    def end_turn(self, reply: str | None) -> None:
        """Add the tools' results and the reply, unless the state's messages have shown them."""
        items = list(self._messages.items())
        turn, calls = items[self._turn_start :], self._tools.take()
        if not any(message.type == "tool" for _, message in turn):
            self._messages = dict(items[: self._turn_start])
            for name, args, result in calls:
                call = {"id": f"call{len(self._messages):05}", "name": name, "args": args}
                self._add(AIMessage("", tool_calls=[call]))
                self._add(ToolMessage(result, tool_call_id=call["id"], name=name))
            self._messages.update(turn)
        if reply and not any(message.type == "ai" and message.text == reply for _, message in turn):
            self._add(AIMessage(reply))

    def _add(self, message: BaseMessage) -> None:
        self._messages[object()] = message


class ToolResults(BaseCallbackHandler):
    """Hears LangChain's tools and retrievers itself, DSPy's tools through `for_dspy`, and the kit's through `add`."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = True

    def __init__(self) -> None:
        self._started: dict[Any, tuple[str, Any]] = {}
        self._ended: list[tuple[str, dict[str, Any], str]] = []
        self._queries: dict[Any, tuple[str, str]] = {}
        self.results: list[tuple[str, str, Any, Any]] = []  # The name, kind, input and output of each call.
        self.for_dspy = _DspyTools(self)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: Any, **run: Any) -> None:
        self._queries[run_id] = run.get("name") or "retriever", query

    def on_retriever_end(self, documents: Any, *, run_id: Any, **run: Any) -> None:
        name, query = self._queries.pop(run_id)
        self.results.append((name, "RETRIEVER", query, plain(documents)))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: Any, **run: Any) -> None:
        call = serialized["name"], run.get("inputs") or ({"input": input_str} if input_str not in ("", "{}") else {})
        if call not in self._started.values():  # Else it is one call, on its way through a wrapper.
            self._started[run_id] = call

    def on_tool_end(self, output: Any, *, run_id: Any, **run: Any) -> None:
        if call := self._started.pop(run_id, None):
            self._keep(*call, output)

    def on_tool_error(self, error: BaseException, *, run_id: Any, **run: Any) -> None:
        self.on_tool_end(f"{type(error).__name__}: {error}", run_id=run_id)

    def add(self, name: str, args: Any, result: Any) -> None:
        if any(name == outer for outer, _ in list(self._started.values())):
            return  # Its wrapper is about to report it.
        self._keep(name, args, result)

    def _keep(self, name: str, args: Any, result: Any) -> None:
        result = result.text if isinstance(result, BaseMessage) else result
        text = str(result) if isinstance(result, str) else json.dumps(plain(result), ensure_ascii=False)
        self._ended.append((name, plain(args), text))
        self.results.append((name, "TOOL", plain(args), text))

    def take(self) -> list[tuple[str, dict[str, Any], str]]:
        ended, self._ended = self._ended, []
        return ended


class _DspyTools(BaseCallback):
    def __init__(self, results: ToolResults) -> None:
        self._results = results

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if not is_ending(instance):
            self._results.on_tool_start(
                {"name": instance.name}, "", run_id=call_id, inputs=inputs.get("kwargs", inputs)
            )

    def on_tool_end(self, call_id: str, outputs: Any, exception: Exception | None = None) -> None:
        if exception:
            self._results.on_tool_error(exception, run_id=call_id)
        else:
            self._results.on_tool_end(outputs, run_id=call_id)


def transcript_of(prediction: Any) -> list[BaseMessage]:
    """Empty for a run that was no conversation."""
    found = prediction.get(f"kit_{TRANSCRIPT}", prediction.get(TRANSCRIPT)) if hasattr(prediction, "get") else None
    return as_messages(found) if isinstance(found, list) and not any(isinstance(m, str) for m in found) else []


def as_messages(value: Any) -> list[BaseMessage]:
    """Empty for anything that is no conversation."""
    with suppress(ValueError, NotImplementedError, KeyError, TypeError):
        return convert_to_messages(list(map(_unchunked, value if isinstance(value, list) else [value])))
    return []


def _unchunked(message: Any) -> Any:
    """As JSON, a streamed message has the name of its class for a type."""
    is_chunk = isinstance(message, dict) and message.get("type") == "AIMessageChunk"
    return message | {"type": "ai"} if is_chunk else message


def as_text(messages: Iterable[BaseMessage]) -> str:
    """For a judge to read. Later lines of a message are indented, so that none can pass for another speaker's."""
    return "\n".join(line.replace("\n", "\n  ") for message in messages for line in _lines(message))


def _lines(message: BaseMessage) -> Iterator[str]:
    if isinstance(message, ToolMessage):
        yield f"Tool result: {message.text}"
    elif message.text:
        yield f"{ {'human': 'User', 'system': 'System'}.get(message.type, 'Assistant') }: {message.text}"
    for call in getattr(message, "tool_calls", ()):
        yield f"Tool call: {call['name']} {json.dumps(plain(call['args']), ensure_ascii=False)}"
