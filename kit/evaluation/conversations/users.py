"""Who plays the user: a column of scripted turns, a function, or a model with a goal."""

import inspect
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import dspy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from kit import context
from kit.errors import Halt, KitError
from kit.evaluation.conversations.transcript import ROW
from kit.evaluation.formats.common import is_blank, match_key
from kit.evaluation.graders.matching import structured
from kit.evaluation.metric import judged_by
from kit.models import factory
from kit.models.failures import classify
from kit.models.retries import describe
from kit.models.usage import USER_NODE
from kit.runtime.loop import wait_for_users
from kit.values import digest

User = str | Callable[[dspy.Example, list[BaseMessage]], Any]
Speaker = Callable[[list[BaseMessage]], Any]

GOAL = "goal"
END = "[END]"
_ENDS = re.compile(r"\[\s*END\s*\]|^\W*END\W*$", re.IGNORECASE)
_GREETING = "Hello. How can I help?"
_INSTRUCTIONS = f"""You are a person who is chatting with an assistant.
Write only your own next message, in a sentence or two.
Give details when you are asked for them, and make up none that your goal lacks.
Once your goal is met, or clearly cannot be, write only {END}."""


class SimulatedUser:
    """A model that plays the user. It sees its goal and what was said, but no tool call and no other column."""

    def __init__(self, lm: Any, goal: str | Sequence[str] = GOAL, *, instructions: str = "") -> None:
        """`goal` names the columns that say what this user wants and knows. `instructions` apply to every row."""
        self.model = lm if isinstance(lm, BaseChatModel) else factory.chat_model(lm)
        self.columns = [goal] if isinstance(goal, str) else list(goal)
        self.instructions = instructions

    def __call__(self, example: dspy.Example, messages: list[BaseMessage]) -> str | None:
        goal = "\n".join(f"Your {name}: {example[name]}" for name in self.columns)
        prompt = [{"role": "system", "content": "\n\n".join(filter(None, (_INSTRUCTIONS, self.instructions, goal)))}]
        # The roles are swapped. Providers want them to alternate, and the other side to open and to have spoken last.
        said = [(message.type, str(message.text)) for message in messages if message.type in ("human", "ai")]
        for kind, text in [("ai", _GREETING), *said]:
            role = "user" if kind == "ai" else "assistant"
            if prompt[-1]["role"] == role:
                prompt[-1]["content"] = f"{prompt[-1]['content']}\n{text}".strip()
            elif text.strip():
                prompt.append({"role": role, "content": text})
        if prompt[-1]["role"] == "assistant":
            prompt.append({"role": "user", "content": "(no reply)"})
        written = str(self.model.invoke(prompt).text)
        # "Yes, go ahead. [END]" is still a turn: the assistant has yet to act on it.
        return _ENDS.sub("", written).strip() or (None if said else str(example[self.columns[0]]))


simulated_user = SimulatedUser


class _RowKey(str):
    """Carries a whole row through DSPy's optimizers, which hand a program nothing but the inputs."""

    example: dspy.Example


def columns_of(user: User) -> list[str]:
    """The inputs that are the user's, and not the graph's."""
    if isinstance(user, str):
        return [user]
    return user.columns if isinstance(user, SimulatedUser) else [ROW]


def with_user_inputs(user: User | None, example: dspy.Example) -> dspy.Example:
    """The row with all that its user reads among the inputs, since those are what tells one row from another."""
    if user is None:
        return example
    inputs, columns = list(example.inputs().keys()), columns_of(user)
    if columns == [ROW]:
        whole = example.without(ROW) if ROW in example else example
        key = _RowKey(digest(dict(whole.items())))
        key.example = whole
        return example.copy(**{ROW: key}).with_inputs(*inputs, ROW)
    for column in columns:
        name = next((name for name in example if match_key(name) == match_key(column)), None)
        if name is None or (is_blank(example[name]) and not isinstance(user, str)):
            raise KitError(f"The user needs a value under {column!r}. The row has: {', '.join(example)}.")
        if isinstance(user, str):
            script(example[name])
        inputs.append(name)
    return example.with_inputs(*inputs)


def script(cell: Any) -> list[Any]:
    """The turns in a list, in JSON, or on the lines of a cell. Of a stored conversation, the user's own."""
    turns = [] if is_blank(cell) else structured(cell)
    if isinstance(turns, str):
        if re.match(r"""\s*\[\s*["'{]""", turns):
            raise KitError(f"The turns {turns!r:.80} are not valid JSON. Complete the list, or write a turn a line.")
        return [line.strip() for line in turns.splitlines() if line.strip()]
    listed = turns if isinstance(turns, list | tuple) else [turns]
    return [turn for turn in map(_users_own, listed) if not is_blank(turn)]


def _users_own(turn: Any) -> Any:
    match turn:
        case (
            BaseMessage(type=role, content=content)
            | {"role": role, "content": content}
            | {"type": "human" | "ai" | "tool" | "system" as role, "content": content}
            | ["user" | "human" | "assistant" | "ai" | "system" as role, content]
        ):
            return content if role in ("user", "human") else None
    return str(turn) if isinstance(turn, int | float) else turn


def speaker(user: User, inputs: Mapping[str, Any]) -> Speaker:
    """What gives the next turn of this row, or None at its end."""
    own = {column: value for column in columns_of(user) for name, value in inputs.items() if is_named(name, column)}
    if (missing := set(columns_of(user)) - own.keys() - {ROW}) and not isinstance(user, str):
        raise Halt(KitError(f"The user needs the input {missing.pop()!r}. The run was given: {', '.join(inputs)}."))
    if isinstance(user, str):
        turns = iter(script(own.get(user)))
        return lambda messages: next(turns, None)
    example = getattr(inputs.get(ROW), "example", None) or dspy.Example({**inputs, **own}).with_inputs(*inputs)
    return lambda messages: _asked(user, example, messages)


def is_named(name: str, column: str) -> bool:
    return match_key(name) == match_key(column)


def _asked(user: Callable[..., Any], example: dspy.Example, messages: list[BaseMessage]) -> Any:
    try:
        with _outside_the_program():
            turn = user(example, messages)
            turn = wait_for_users(turn) if inspect.iscoroutine(turn) else turn
    except Exception as error:
        if classify(error) != "row":
            raise
        raise Halt(KitError(f"The function that plays the user raised {describe(error)}")) from error
    if not isinstance(turn, str | list | Mapping | BaseMessage | None):
        raise Halt(KitError(f"The user returned {turn!r:.80}. Return the next turn as text, or None to end."))
    turn = turn.content if isinstance(turn, BaseMessage) else _users_own(turn)
    return None if is_blank(turn) else turn


@contextmanager
def _outside_the_program() -> Iterator[None]:
    """The user's calls are never tuned or made into demos, and add nothing to the row's cost or latency."""
    here, started = context.current(), time.monotonic()
    row, waited = here.row, here.row.waited if here.row else 0.0
    apart: dict[str, Any] = {"binding": None, "row": None, "meters": here.meters[:-1], "node": USER_NODE}
    try:
        with dspy.context(trace=[]), judged_by(None), context.using(**apart):
            yield
    finally:
        if row:
            row.waited = waited + time.monotonic() - started
