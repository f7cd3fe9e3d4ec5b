"""Finding the rate that a model permits, and keeping all the rows of a process to it.

Requests go freely until one is refused. Then they are spaced: each refusal widens the gap, and each reply narrows it.
"""

import threading
from collections import deque
from dataclasses import dataclass, field

# The gap's factor at a refusal, and the share that each reply in a row takes off. Where a refusal costs a whole
# second, the limit is approached more slowly.
_QUICKLY, _SLOWLY = (1.3, 0.002), (1.15, 0.00015)
_MOST_NARROWING = 0.06
_FIRST_GAP, _WIDEST_GAP = 0.02, 2.0
_CATCH_UP = 0.002  # A sleeper wakes late.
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
    _steps: tuple[float, float] = _QUICKLY
    _streak: int = 0  # replies in a row, or refusals if negative
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take_turn(self, now: float) -> float:
        """Zero if a request may go now, or else the seconds after which to ask again."""
        with self._lock:
            turn = max(self._next_turn, self.paused_until)
            if turn > now:
                return turn - now
            if now - turn > _FORGET_AFTER:
                self.gap, self.refused_since = 0.0, None
                self._recent.clear()
            self._next_turn = max(turn, now - _CATCH_UP) + self.gap
            return 0.0

    def note_reply(self, now: float) -> None:
        with self._lock:
            self.replies, self.refused_since = self.replies + 1, None
            self._streak = max(0, self._streak) + 1
            self._recent.append(now)
            self.gap *= 1 - min(_MOST_NARROWING, self._steps[1] * self._streak + 0.003 * self.gap)

    def note_refusal(self, now: float, retry_after: float | None) -> None:
        with self._lock:
            self._streak = min(0, self._streak) - 1
            self._steps = _SLOWLY if (retry_after or 0) >= _SHARED_PAUSE else _QUICKLY
            self.refused_since = now if self.refused_since is None else self.refused_since
            if retry_after and retry_after > _SHARED_PAUSE:
                self.paused_until = max(self.paused_until, now + retry_after)
            if self._recent:  # The rate that was reached is permitted, so there is no need to go slower.
                reached = (now - self._recent[0]) / len(self._recent)
                self.gap = min(max(self.gap * self._steps[0], _FIRST_GAP), reached, _WIDEST_GAP)
                # It used no turn, and may have been only just too early.
                self._next_turn = min(self._next_turn, now + self.gap * -self._streak / 5)


_paces: dict[object, Pace] = {}


def pace_of(endpoint: object) -> Pace:
    return _paces.get(endpoint) or _paces.setdefault(endpoint, Pace())
