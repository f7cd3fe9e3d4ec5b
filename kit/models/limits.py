"""Caps on a model's requests and tokens a minute, kept by all the calls of a process together."""

import math
import threading
from collections import deque
from dataclasses import dataclass
from numbers import Real

from kit.errors import KitError

MINUTE = 60.0
EVERY_MODEL = "*"
LIMITS_KEY = "kit_limits"  # in a chat model's metadata

_SLACK = 1.005  # Requests do not reach the server as evenly as they leave.
_CATCH_UP = 0.002  # A sleeper wakes late.
_RECHECK = 1 / 600  # Of a minute. A reply may turn out to have used fewer tokens than were set aside.
_CHARACTERS_A_TOKEN = 3.0  # Until a reply says better. English has about four.
_FIRST_REPLY_TOKENS = 256


@dataclass(frozen=True)
class Limits:
    rpm: float | None = None
    tpm: float | None = None

    def __post_init__(self) -> None:
        for name, cap in vars(self).items():
            if cap is not None and (
                isinstance(cap, bool) or not isinstance(cap, Real) or not 0 < float(cap) < math.inf
            ):
                raise KitError(f"`{name}` is a cap for each minute, and must be a number above zero, not {cap!r}.")

    def __or__(self, other: Limits) -> Limits:
        return Limits(self.rpm or other.rpm, self.tpm or other.tpm)


NO_LIMITS = Limits()
_stated: dict[str, Limits] = {}


def set_limits(model: str = EVERY_MODEL, *, rpm: float | None = None, tpm: float | None = None) -> None:
    """Cap the model that reports call `model`, or with no name each model. With no cap, lift the earlier ones."""
    given = Limits(rpm, tpm)
    _stated[model] = given if given == NO_LIMITS else given | _stated.get(model, NO_LIMITS)


def limits_for(model: str, own: Limits | None) -> Limits:
    limits = own or NO_LIMITS
    for name in (model, model.partition("/")[2], EVERY_MODEL) if _stated else ():
        limits |= _stated.get(name, NO_LIMITS)
    return limits


@dataclass
class Reservation:
    time: float
    characters: int
    tokens: float


class Limiter:
    """Requests are spaced evenly, since providers also count them by the second. Tokens are summed over a minute."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._next_turn = -math.inf
        self._sent: deque[Reservation] = deque()
        self._used = 0.0
        self._tokens_a_character = 1 / _CHARACTERS_A_TOKEN
        self._replies: deque[int] = deque(maxlen=16)
        self._lock = threading.Lock()

    def reserve(self, now: float, characters: int) -> Reservation | float:
        """A place for a request that may go now, or else the seconds after which to ask again."""
        rpm, tpm = self._limits.rpm, self._limits.tpm
        with self._lock:
            if self._next_turn > now:
                return self._next_turn - now
            while self._sent and self._sent[0].time <= now - _SLACK * MINUTE:
                self._set_tokens(self._sent.popleft(), 0).time = -math.inf
            tokens = characters * self._tokens_a_character + max(self._replies, default=_FIRST_REPLY_TOKENS)
            if tpm and self._sent and self._used + tokens > tpm:  # One that is over the cap by itself goes alone.
                return min(self._sent[0].time + _SLACK * MINUTE - now, _RECHECK * MINUTE)
            if rpm:
                self._next_turn = max(self._next_turn, now - _CATCH_UP) + _SLACK * MINUTE / rpm
            self._sent.append(reservation := Reservation(now, characters, 0))
            return self._set_tokens(reservation, tokens)

    def settle(self, reservation: Reservation, input_tokens: int, output_tokens: int) -> None:
        """Replace the estimate by what the request used."""
        with self._lock:
            if reservation.time > -math.inf:
                self._set_tokens(reservation, input_tokens + output_tokens)
            if input_tokens:
                self._replies.append(output_tokens)
                seen = input_tokens / max(reservation.characters, 1)
                self._tokens_a_character = max(seen, (self._tokens_a_character + seen) / 2)

    def _set_tokens(self, reservation: Reservation, tokens: float) -> Reservation:
        self._used += tokens - reservation.tokens
        reservation.tokens = tokens
        return reservation


_limiters: dict[object, Limiter] = {}


def limiter_of(endpoint: object, limits: Limits) -> Limiter | None:
    if limits == NO_LIMITS:
        return None
    return _limiters.get((endpoint, limits)) or _limiters.setdefault((endpoint, limits), Limiter(limits))
