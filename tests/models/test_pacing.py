"""Rows against a server that enforces a rate."""

import time
from collections import deque
from dataclasses import replace

import dspy
import pytest

import kit
from tests.providers import ERRORS, Providers


def bucket(rate):
    tokens, last = rate, time.monotonic()

    def allows(now):
        nonlocal tokens, last
        tokens, last = min(rate, tokens + (now - last) * rate), now
        tokens -= (allowed := tokens >= 1)
        return allowed

    return allows


def window(rate):
    recent = deque([-1.0] * rate, maxlen=rate)

    def allows(now):
        if allowed := now - recent[0] >= 1:
            recent.append(now)
        return allowed

    return allows


def share_reached(limit, headers, library, rate, rows):
    """The share of the permitted rate after the first second's allowance, and the refusals for each row."""
    allows, refusal = limit(rate), replace(ERRORS["openai"]["throttled"], headers=headers)
    with Providers("yes", delay=0.01) as server:
        server.refuse = lambda request: None if allows(request.time) else refusal
        lm, chat = server.lm("openai"), server.chat("openai")

        class Ask(dspy.Module):
            def forward(self, question):
                return dspy.Prediction(answer=lm(question)[0] if library == "dspy" else chat.invoke(question).text)

        data = [dspy.Example(question=str(number), answer="yes").with_inputs("question") for number in range(rows)]
        report = kit.evaluate(Ask(), lambda example, run, trace=None: run.answer == "yes", data, workers=8)
    assert report.score == 1 and report.usage.calls == rows
    seconds = server.requests[-1].time - server.requests[0].time
    return (rows - rate) / rate / seconds, len(server.requests) / rows - 1


@pytest.mark.parametrize(
    ("limit", "headers", "library"), [(bucket, {"Retry-After": 1}, "dspy"), (window, {}, "langchain")]
)
def test_a_rate_limit_slows_a_run_and_loses_no_row(limit, headers, library):
    share, refusals = share_reached(limit, headers, library, rate=10, rows=40)
    assert share > 0.5 and refusals < 2


if __name__ == "__main__":
    dspy.configure_cache(enable_disk_cache=False)
    for limit in (bucket, window):
        for headers in ({}, {"Retry-After": 1}):
            for library in ("dspy", "langchain"):
                share, refusals = share_reached(limit, headers, library, rate=20, rows=600)
                print(f"{limit.__name__} {headers} {library}: {share:.0%} of the rate, {refusals:.1f} refusals a row")
