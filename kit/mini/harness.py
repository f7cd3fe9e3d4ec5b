"""Mini harness, 1 of 3: ask the model, run the tools that it names, show it the results, and know when to stop."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kit.mini.histories import History, Linear, Message

# Given the messages and the tools, a model returns
# {"role": "assistant", "content": text, "tool_calls": [{"id", "name", "args"}], "tokens": used}; the last two may lack.
Model = Callable[[list[Message], Sequence[Callable]], Message]

REPEATS = 3
LONGEST_CYCLE = 3


@dataclass(frozen=True)
class Budget:
    """Checked before each call. A call's tokens are known only after it, so the last may go over."""

    calls: int = 20
    tokens: float = float("inf")


@dataclass(frozen=True)
class Outcome:
    status: Literal["done", "budget", "stuck"]
    answer: str | None
    calls: int
    tokens: int


def run(
    model: Model, tools: Sequence[Callable], task: str, budget: Budget | None = None, history: History | None = None
) -> Outcome:
    budget, history = budget or Budget(), history or Linear()
    history.append({"role": "user", "content": task})
    calls = tokens = 0
    recent: deque[Any] = deque(maxlen=REPEATS * LONGEST_CYCLE)  # Apart from the history, which may forget.
    while calls < budget.calls and tokens < budget.tokens:
        reply = model(history.view(), tools)
        calls, tokens = calls + 1, tokens + reply.get("tokens", 0)
        history.append(reply)
        if not reply.get("tool_calls"):
            return Outcome("done", reply["content"], calls, tokens)
        turn = []
        for call in reply["tool_calls"]:
            history.append(result := run_tool(tools, call))
            turn.append((call["name"], call["args"], result["content"]))
        recent.append(turn)
        if is_stuck(list(recent)):
            return Outcome("stuck", None, calls, tokens)
    return Outcome("budget", None, calls, tokens)


def run_tool(tools: Sequence[Callable], call: dict[str, Any]) -> Message:
    """A failure is a result like any other: the model that reads it can often mend its call."""
    by_name = {tool.__name__: tool for tool in tools}
    try:
        if call["name"] not in by_name:
            raise LookupError(f"There is no tool {call['name']!r}. Choose from: {', '.join(by_name)}.")
        content = str(by_name[call["name"]](**call["args"]))
    except Exception as error:
        content = f"{type(error).__name__}: {error}"
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


def is_stuck(turns: Sequence[Any]) -> bool:
    """Whether the turns end in a short cycle, repeated. A turn includes its results: polling that moves is fine."""
    for length in range(1, LONGEST_CYCLE + 1):
        tail = list(turns[-length * REPEATS :])
        if len(tail) == length * REPEATS and tail == tail[:length] * REPEATS:
            return True
    return False
