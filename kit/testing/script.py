"""The replies of a scripted model, whichever library or protocol asks for them."""

import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kit.errors import KitError
from kit.models.identity import fingerprint
from kit.testing.prompt import Prompt

Reply = Mapping[str, Any] | str
Replies = Reply | Sequence[Reply | BaseException] | Callable[[Prompt], Any]


class Script:
    def __init__(self, replies: Replies, name: str | None = None, record: bool = True, cache: bool = False) -> None:
        if isinstance(replies, list | tuple) and not replies:
            raise KitError("A scripted model needs at least one reply.")
        self.prompts: list[Prompt] = []
        self._replies, self._record = replies, record
        self._turn = 0
        self._lock = threading.Lock()
        # A named function keeps its cached replies when it is edited, say to stop failing. Nothing else does.
        content = None if name and callable(replies) else replies
        self.identity = (cache and fingerprint([name, content])) or uuid.uuid4().hex

    def answer(self, prompt: Prompt) -> Any:
        with self._lock:
            turn, self._turn = self._turn, self._turn + 1
            if self._record:
                self.prompts.append(prompt)
        reply: Any = self._replies
        if callable(reply):
            reply = reply(prompt)
        elif isinstance(reply, list | tuple):
            reply = reply[turn % len(reply)]
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def __deepcopy__(self, memo: object) -> Script:
        return self  # optimizers copy models, and a test wants every prompt in one place


def count_tokens(text: str) -> int:
    """About four characters a token."""
    return len(text) // 4 + 1


def split_tokens(text: str) -> list[str]:
    return re.findall(r"\s*\]\]\n|\s*\S+|\s+", text) or [""]
