"""Finding the rate that a model permits, and keeping all the rows of a process to it.

Requests go freely until one is refused. Then they are spaced: each refusal widens the gap, and each reply narrows it.
"""

import threading
from collections import deque
from dataclasses import dataclass, field

_WIDEN = 1.25
_FIRST_GAP, _WIDEST_GAP = 0.02, 2.0
_FORGET_AFTER = 60.0
# `Retry-After` counts whole seconds, so its least value says nothing of the other requests.
_SHARED_PAUSE = 1.0


@dataclass
class Pace:
    gap: float = 0.0
    paused_until: float = 0.0
    replies: int = 0
    refused_since: float | None = None  # with no reply in between
    _next_turn: float = 0.0
    _streak: int = 0
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take_turn(self, now: float) -> float:
        """The seconds until a request may go."""
        with self._lock:
            if now - max(self._next_turn, self.paused_until) > _FORGET_AFTER:
                self.gap, self.refused_since = 0.0, None
                self._recent.clear()
            turn = max(now, self._next_turn, self.paused_until)
            self._next_turn = turn + self.gap
            return turn - now

    def note_reply(self, now: float) -> None:
        with self._lock:
            self.replies, self._streak, self.refused_since = self.replies + 1, self._streak + 1, None
            self._recent.append(now)
            self.gap *= 1 - min(0.1, 0.002 * self._streak + 0.1 * self.gap)

    def note_refusal(self, now: float, retry_after: float | None) -> None:
        with self._lock:
            self._streak = 0
            self.refused_since = now if self.refused_since is None else self.refused_since
            if retry_after and retry_after > _SHARED_PAUSE:
                self.paused_until = max(self.paused_until, now + retry_after)
            if self._recent:  # The rate that was reached is permitted, so there is no need to go slower.
                reached = (now - self._recent[0]) / len(self._recent)
                self.gap = min(max(self.gap * _WIDEN, _FIRST_GAP), reached, _WIDEST_GAP)


_paces: dict[object, Pace] = {}


def pace_of(endpoint: object) -> Pace:
    return _paces.get(endpoint) or _paces.setdefault(endpoint, Pace())
