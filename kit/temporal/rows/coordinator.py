"""The caller's side of a row in flight: it hands out the prompts, keeps the budgets and takes unstored results."""

import threading
import uuid
from collections.abc import Sequence
from typing import Any

from kit import context
from kit.errors import Halt
from kit.models import budget
from kit.models.prices import Price
from kit.models.usage import Call
from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.temporal.payloads import pack

PIECE = 400_000  # Bytes in one query. Temporal warns at 512 KiB.


class Account:
    """One row in flight, under the meters and budgets of the code that asked for it.

    A row has one attempt for each worker that takes it. Every method can be called twice, as a retried query does.
    """

    def __init__(self, setup: dict[str, Any]) -> None:
        self.id = uuid.uuid4().hex
        self.refusal: Halt | None = None
        self._setup, self._packed = setup, b""
        self._context = context.current()
        self._recorded: dict[str, int] = {}
        self._admitted: set[tuple[str, int]] = set()
        self._pieces: dict[str, dict[int, bytes]] = {}
        self._lock = threading.Lock()

    @property
    def caps(self) -> list[str]:
        left = [item for each in self._context.budgets for item in each.remaining().items()]
        return sorted({name for name, amount in left if amount is not None})

    def fetch(self, attempt: str, offset: int) -> bytes:
        self._packed = self._packed or pack(self._setup)
        return self._packed[offset : offset + PIECE]

    def admit(self, attempt: str, number: int, model: str, price: Price | None, first: int, calls: list[Call]) -> bool:
        """Record the calls that have ended, then take the attempt's next request from the budgets."""
        self.record(attempt, first, calls)
        if (attempt, number) not in self._admitted:
            try:
                budget.admit(self._context.budgets, model, lambda: price)
            except Halt as halt:
                self.refusal = halt
                return False
            self._admitted.add((attempt, number))
        return True

    def record(self, attempt: str, first: int, calls: Sequence[Call]) -> None:
        """`calls` are the attempt's, from number `first` on."""
        with self._lock:
            done = self._recorded.get(attempt, 0)
            self._recorded[attempt] = max(done, first + len(calls))
        for call in calls[done - first :]:
            for each in self._context.budgets:
                each.record(call)
            for reading in self._context.meters:
                reading.record(call)

    def deliver(self, attempt: str, offset: int, piece: bytes) -> None:
        self._pieces.setdefault(attempt, {})[offset] = piece

    def delivered(self, attempt: str) -> bytes:
        return b"".join(self._pieces[attempt].values())


class Coordinator:
    def __init__(self) -> None:
        self.id = f"kit-coordinator-{uuid.uuid4().hex}"
        self.accounts: dict[str, Account] = {}

    def answer(self, request: bytes) -> bytes:
        """Whether the row is still wanted, and the reply."""
        account_id, verb, *arguments = decode(request)
        if (account := self.accounts.get(account_id)) is None:
            return encode([False, None])
        verbs: dict[str, Any] = {"fetch": account.fetch, "admit": account.admit, "deliver": account.deliver}
        return encode([True, verbs[verb](*arguments)])
