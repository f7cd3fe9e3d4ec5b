"""The bare tool loop and the two-node agent beside LangChain's agent. A script plays the model, whatever --lm says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_core.messages import convert_to_openai_messages

from evals.versus.pairs import Check, Pair, Side, Work
from kit.mini import agent, harness
from kit.mini.histories import Linear, Message
from kit.runtime.stuck import stuck
from kit.testing import scripted_chat_model

CAP = 3


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def counting(messages: list[Message], tools: Sequence[Callable] = ()) -> Message:
    """Adds up to the number in the task, one call a turn."""
    results = [int(message["content"]) for message in messages if message["role"] == "tool"] or [0]
    if results[-1] >= int(messages[0]["content"]):
        return {"role": "assistant", "content": f"Reached {results[-1]}."}
    call = {"id": f"call {len(results)}", "name": "add", "args": {"a": results[-1], "b": 1}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _real_agent(**options: Any) -> Any:
    def reply(prompt: Any) -> Any:
        message = counting(prompt.messages)
        return message if "tool_calls" in message else message["content"]

    return create_agent(scripted_chat_model(reply, record=False), [add], **options)


def _task(target: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": str(target)}]}


def _said(messages: list[Message]) -> list[Any]:
    return [(message["role"], message["content"], message.get("tool_call_id")) for message in messages]


def checks(folder: Path) -> Iterator[Check]:
    real = _said(convert_to_openai_messages(_real_agent().invoke(_task(4))["messages"]))
    harness.run(counting, [add], "4", history=(history := Linear()))
    yield Check("The bare loop: same transcript", _said(history.view()), real, "messages")
    graph = agent.create_agent(counting, [add])
    yield Check("The two-node agent: same transcript", _said(graph.invoke(_task(4))["messages"]), real, "messages")

    capped = _real_agent(middleware=[ModelCallLimitMiddleware(run_limit=CAP)]).invoke(_task(99))["messages"]
    harness.run(counting, [add], "99", harness.Budget(calls=CAP), history := Linear())
    # LangChain adds a last message of its own to say why it stopped.
    yield Check(
        "Same stop at a budget", _said(history.view()), _said(convert_to_openai_messages(capped[:-1])), "messages"
    )

    histories = [turns for length in range(11) for turns in product("ab", repeat=length)]
    yield Check(
        "Stuck when the kit says so", [*map(harness.is_stuck, histories)], [*map(stuck, histories)], "histories"
    )


@contextmanager
def _mini_turns(folder: Path) -> Iterator[Work]:
    yield lambda steps: [harness.run(counting, [add], "4") for _ in range(steps // 5)]


@contextmanager
def _real_turns(folder: Path) -> Iterator[Work]:
    real = _real_agent()
    yield lambda steps: [real.invoke(_task(4)) for _ in range(steps // 5)]


PAIR = Pair(
    "LangChain's agent",
    checks,
    Side(["kit.mini.harness", "kit.mini.histories", "kit.mini.agent"], "import kit.mini.agent", _mini_turns),
    Side(["langchain", "langchain_core"], "from langchain.agents import create_agent", _real_turns),
    step="A turn, in runs of five",
    only_real="Providers' tool formats, checked arguments, tools that run at once, middleware, structured output",
)
