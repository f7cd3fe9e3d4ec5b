"""The turns of one row: what the graph is sent each time, and when the conversation ends."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.channels import LastValue
from langgraph.types import Command

from kit.bridge.inputs import typed_inputs
from kit.bridge.program import Program
from kit.errors import Halt, KitError
from kit.evaluation.conversations.transcript import TRANSCRIPT, ToolResults, Transcript, as_messages
from kit.evaluation.conversations.users import GOAL, columns_of, is_named, speaker

MAX_TURNS = 10
ENDED_BY = "ended_by"
_TURN_KEYS = ("messages", "question", "message", "request", "input", "query", "text")
_REPLY_KEYS = ("answer", "reply", "response", "output")


class Conversation:
    def __init__(
        self, program: Program, given: Mapping[str, Any], accepted: list[str] | None, tools: ToolResults
    ) -> None:
        """`accepted` are the graph's input keys, or None where it declares none and takes each input whole."""
        user, self._graph, self._whole = program.options.user, program.source, accepted is None
        self._speak, self._accepted = speaker(user, given), accepted or ()
        self._max_turns = program.options.max_turns or (None if isinstance(user, str) else MAX_TURNS)
        users = [name for name in given if any(is_named(name, column) for column in columns_of(user))]
        rest = {name: value for name, value in given.items() if name not in users}
        self.inputs = typed_inputs(self._graph, {n: v for n, v in rest.items() if not self._is_for_the_user(n, v)})
        keys = [*self._accepted, *self.inputs]
        texts = [name for name, value in self.inputs.items() if isinstance(value, str)]
        named = [name for name in (*(users if isinstance(user, str) else ()), *_TURN_KEYS) if name in keys]
        self._key = next(iter(named), texts[0] if len(texts) == 1 else "messages" if self._whole else None)
        self.transcript = Transcript(tools)
        self._history: Any = []
        self._written: dict[str, str] = {}
        self._turns = 0
        self._ended_by = "user"

    def payloads(self) -> Iterator[dict[str, Any]]:
        """The graph's input for each turn. The row's own inputs open, if they hold a message."""
        if opening := self.inputs.get(self._key or ""):
            self._begin(opening)
            yield self.inputs
            self._end(None)
        while (turn := self._next_turn()) is not None:
            yield self._payload(turn)
            self._end(None)
        if not self._turns:
            raise Halt(KitError("The user said nothing. Give the row an opening message, or return a first turn."))

    def answer(self, question: str) -> Command[Any] | None:
        """For a graph that pauses to hear from its user. None if the user has nothing more to say."""
        self._end(question)
        if (turn := self._next_turn()) is None:
            self._speak = lambda messages: None
            return None
        self._begin(self._said(turn))
        return Command(resume=turn)

    def read_state(self, state: Mapping[str, Any]) -> None:
        if "messages" in state:
            self._history = state["messages"]
            self.transcript.read(self._history)

    def read_updates(self, updates: Mapping[str, Any]) -> None:
        for update in updates.values():
            fields = {"output": update} if isinstance(update, str) else update if isinstance(update, Mapping) else {}
            self._written |= {k: v for k, v in fields.items() if isinstance(v, str) and k != self._key}

    def added_to(self, values: dict[str, Any]) -> dict[str, Any]:
        """The final state with the transcript. Where the graph has keys of those names, these begin with `kit_`."""
        added = {TRANSCRIPT: self.transcript.messages, ENDED_BY: self._ended_by}
        return values | {f"kit_{name}" if name in values else name: value for name, value in added.items()}

    def _is_for_the_user(self, name: str, value: Any) -> bool:
        """A lone input is a chat graph's opening message, but a goal or a list of turns is none."""
        is_script = isinstance(value, list) and all(isinstance(turn, str) for turn in value)
        return name not in self._accepted and (name == GOAL or (is_script and not self._whole))

    def _next_turn(self) -> Any:
        if self._turns == self._max_turns:
            self._ended_by = "max_turns"
            return None
        return self._speak(self.transcript.messages)

    def _payload(self, turn: Any) -> dict[str, Any]:
        constant = self.inputs if self._whole or not self._turns else {}
        self._begin(self._said(turn))
        if isinstance(turn, Mapping):
            return {**constant, **turn}
        if self._key is None:
            mend = f"Have the user return a dict of inputs, from: {', '.join(self._accepted)}."
            raise Halt(KitError(f"The graph has no input that is plainly the user's message. {mend}"))
        if self._key != "messages":
            return constant | typed_inputs(self._graph, {self._key: turn})
        sent = typed_inputs(self._graph, {"messages": [{"role": "user", "content": turn}]})["messages"]
        # Without a reducer, an input replaces the history, so a client sends all of it.
        is_replaced = isinstance(self._graph.channels.get("messages"), LastValue)
        return constant | {"messages": [*(self._history if is_replaced else ()), *sent]}

    def _said(self, turn: Any) -> Any:
        if isinstance(turn, Mapping):
            return turn.get(self._key) or "\n".join(f"{name}: {value}" for name, value in turn.items())
        return [{"role": "user", "content": turn}]

    def _begin(self, said: Any) -> None:
        self._turns += 1
        self.transcript.begin_turn(as_messages(said) or [HumanMessage(str(said))])

    def _end(self, question: str | None) -> None:
        written, self._written = self._written, {}
        last = [] if self._history else list(written.values())[-1:]
        replies = [*(written[key] for key in _REPLY_KEYS if key in written), *last]
        self.transcript.end_turn(next(iter(replies), None))
        self.transcript.end_turn(question)
