"""Rows against a server that enforces a rate."""

from dataclasses import replace

import dspy
import pytest

import kit
from benchmarks import pacing
from tests.providers import ERRORS, Providers


def share_reached(limit, headers, library, rate, rows):
    """The share of the permitted rate after the first second's allowance, and the refusals for each row."""
    wait, refusal = limit(rate, 1), replace(ERRORS["openai"]["throttled"], headers=headers)
    with Providers("yes", delay=0.01) as server:
        server.refuse = lambda request: refusal if wait(request.time, 1) else None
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
    ("limit", "headers", "library"),
    [(pacing.token_bucket, {"Retry-After": 1}, "dspy"), (pacing.sliding_window, {}, "langchain")],
)
def test_a_rate_limit_slows_a_run_and_loses_no_row(limit, headers, library):
    share, refusals = share_reached(limit, headers, library, rate=10, rows=40)
    assert share > 0.5 and refusals < 2


@pytest.mark.parametrize("says_when", [False, True])
@pytest.mark.parametrize("rate", [(20, 1, False), (60, 60, False), (100, 60, True)])
@pytest.mark.parametrize("limit", [pacing.token_bucket, pacing.sliding_window, pacing.fixed_window])
def test_nine_tenths_of_the_permitted_rate_are_reached_on_a_simulated_clock(limit, rate, says_when):
    share, refusals = pacing.share_reached(limit, *rate, says_when)
    assert share >= 0.9 and refusals < 1


if __name__ == "__main__":
    dspy.configure_cache(enable_disk_cache=False)
    for limit in (pacing.token_bucket, pacing.sliding_window):
        for headers in ({}, {"Retry-After": 1}):
            for library in ("dspy", "langchain"):
                share, refusals = share_reached(limit, headers, library, rate=20, rows=400)
                print(f"{limit.__name__} {headers} {library}: {share:.0%} of the rate, {refusals:.1f} refusals a row")
