"""The share of a server's permitted rate that rows reach with no cap given: python -m benchmarks.pacing

The kit's own sending logic runs against a simulated server and clock, so that limits by the minute take no minutes.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from dspy import lm15

from kit.models import sending
from kit.models.retries import supervised

# Each takes a request's time and size, and gives the seconds until it would be let through: zero if it is now.
Limit = Callable[[float, float], float]
WORKERS = 8
PERIODS = 10
SHORTEST_RUN = 30  # Seconds. The last row to be refused waits a whole second, which is much of a shorter run.


def token_bucket(count: int, period: float) -> Limit:
    tokens, last = float(count), None

    def wait(now: float, size: float) -> float:
        nonlocal tokens, last
        tokens, last = min(count, tokens + (now - (now if last is None else last)) * count / period), now
        if tokens < size:
            return (size - tokens) * period / count
        tokens -= size
        return 0

    return wait


def sliding_window(count: int, period: float) -> Limit:
    recent, used = deque[tuple[float, float]](), 0.0

    def wait(now: float, size: float) -> float:
        nonlocal used
        while recent and recent[0][0] + period <= now:
            used -= recent.popleft()[1]
        if used + size > count:
            return recent[0][0] + period - now
        recent.append((now, size))
        used += size
        return 0

    return wait


def fixed_window(count: int, period: float) -> Limit:
    used: dict[float, float] = {}

    def wait(now: float, size: float) -> float:
        if used.setdefault(now // period, 0) + size > count:
            return period - now % period
        used[now // period] += size
        return 0

    return wait


def simulate(limit: Limit, sizes: list[float], latency: float, says_when: bool) -> tuple[list[float], int]:
    """When each row was let through, and how many requests were refused. A lost row is an error."""
    rng, now, passed, refused, todo = random.Random(0), 0.0, list[float](), 0, iter(sizes)
    exchange: Any = SimpleNamespace(endpoint=object(), model="simulated", limits=None, settle=None, managed=True)

    def worker() -> Iterator[float]:
        nonlocal refused
        for size in todo:
            tries = sending.Tries(exchange)
            while True:
                while pause := tries.until_turn():
                    yield pause
                if not (wait := limit(now, size)):
                    break
                refused += 1
                yield latency / 5
                error = lm15.RateLimitError("Too many.", status=429, retry_after=math.ceil(wait) if says_when else None)
                if (again := tries.pause_after(error)) is None:
                    raise error
                yield again
            passed.append(now)
            yield latency * rng.uniform(0.5, 1.5)
            tries.succeeded()

    clock, order = SimpleNamespace(monotonic=lambda: now), itertools.count()
    seeded = SimpleNamespace(SystemRandom=lambda: rng)
    with mock.patch.multiple(sending, time=clock, random=seeded), supervised():
        due = [(0.0, next(order), worker()) for _ in range(WORKERS)]
        while due:
            now, _, running = heapq.heappop(due)
            if (sleep := next(running, None)) is not None:
                heapq.heappush(due, (now + sleep + 0.0005, next(order), running))
    return passed, refused


def share_reached(kind: Any, count: int, period: float, by_tokens: bool, says_when: bool) -> tuple[float, float]:
    """After the allowances of two periods, in which the limit is found. Also the refusals for each row."""
    periods = max(PERIODS, round(SHORTEST_RUN / period))
    latency = WORKERS * period / count / 5  # Left alone, the workers would go five times too fast.
    rng = random.Random(0)
    sizes = [rng.uniform(0.2, 1.8) if by_tokens else 1.0 for _ in range((periods + 2) * count)]
    passed, refused = simulate(kind(count, period), sizes, latency, says_when)
    return sum(sizes[2 * count :]) / count * period / (passed[-1] - passed[2 * count - 1]), refused / len(passed)


def main() -> None:
    rates = {"20 a second": (20, 1, False), "60 a minute": (60, 60, False), "3,000 a minute": (3000, 60, False)}
    rates["Tokens for 200 a minute"] = (200, 60, True)
    print(f"| Server | `Retry-After` | {' | '.join(rates)} |\n|{' --- |' * (len(rates) + 2)}")
    for kind, says_when in itertools.product((token_bucket, sliding_window, fixed_window), (False, True)):
        cells = ("{:.0%} ({:.2f})".format(*share_reached(kind, *rate, says_when)) for rate in rates.values())
        name = kind.__name__.replace("_", " ").capitalize()
        print(f"| {name} | {'Sent' if says_when else 'Not sent'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
