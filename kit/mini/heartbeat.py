"""Mini harness, 3 of 3: what it costs to wake an agent on a timer, when every waking sends the same long prompt.

Caching helps only if the next waking comes before the cache expires. Otherwise every waking pays extra to write a
cache that is never read. The prices are examples: put in your provider's.
"""

import math
from dataclasses import dataclass

MINUTES_A_MONTH = 30 * 24 * 60


@dataclass(frozen=True)
class Caching:
    """An entry lives for `minutes` after its last use. Writing and reading cost these multiples of the input price."""

    minutes: float
    write: float
    read: float


NO_CACHE = Caching(minutes=0, write=1, read=1)
SHORT_CACHE = Caching(minutes=5, write=1.25, read=0.1)
LONG_CACHE = Caching(minutes=60, write=2, read=0.1)


@dataclass(frozen=True)
class Heartbeat:
    every_minutes: float
    prefix_tokens: int = 20_000  # Instructions, tools and memory: the part that can be cached.
    fresh_tokens: int = 200
    output_tokens: int = 50
    price: tuple[float, float] = (3, 15)  # Dollars per million input and output tokens.

    def __post_init__(self) -> None:
        if not self.every_minutes > 0:
            raise ValueError(f"every_minutes must be above 0, not {self.every_minutes}.")

    def monthly_dollars(self, caching: Caching) -> float:
        beats = math.ceil(MINUTES_A_MONTH / self.every_minutes)
        writes = 1 if self.every_minutes < caching.minutes else beats
        prefixes = writes * caching.write + (beats - writes) * caching.read
        input_tokens = prefixes * self.prefix_tokens + beats * self.fresh_tokens
        return (input_tokens * self.price[0] + beats * self.output_tokens * self.price[1]) / 1e6
