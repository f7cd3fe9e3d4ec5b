import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kit.mini.durable import (
    ActivityError,
    NondeterminismError,
    NonRetryableError,
    RetryPolicy,
    VirtualClock,
    idempotency_key,
    run,
)


class Crash(BaseException):
    pass


def playing(*outcomes):
    """An activity that raises or returns each outcome in turn, and keeps the keys that it was called with."""

    def activity(*args):
        outcome = outcomes[len(activity.keys)]
        activity.keys.append(idempotency_key())
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    activity.keys = []
    return activity


def only(activity, **policy):
    return lambda flow: flow.execute_activity(activity, retry=RetryPolicy(**policy))


def test_retries_back_off_up_to_a_ceiling_under_one_key():
    activity, clock = playing(*[OSError()] * 4, "ok"), VirtualClock()
    assert run(only(activity, maximum_attempts=5, maximum_interval=5), history="h", clock=clock) == "ok"
    assert clock.seconds == 1 + 2 + 4 + 5
    assert len(set(activity.keys)) == 1


@pytest.mark.parametrize(("error", "attempts"), [(OSError(), 3), (NonRetryableError(), 1), (KeyError(), 1)])
def test_a_failure_is_final_and_is_replayed(error, attempts):
    activity = playing(*[error] * 9)
    for _ in range(2):
        with pytest.raises(ActivityError) as raised:
            run(only(activity, non_retryable=(LookupError,)), history="h")
        assert (raised.value.kind, raised.value.attempts) == (type(error).__name__, attempts)
    assert len(activity.keys) == attempts


def test_a_crash_does_not_reset_the_attempts():
    activity = playing(OSError(), OSError(), Crash(), OSError(), "too late")
    with pytest.raises(Crash):
        run(only(activity), history="h")
    with pytest.raises(ActivityError):
        run(only(activity), history="h")


def test_a_timer_waits_only_for_what_is_left():
    class Dying(VirtualClock):
        def sleep(self, seconds):
            raise Crash

    def workflow(flow):
        flow.sleep(100)

    with pytest.raises(Crash):
        run(workflow, history="h", clock=Dying())
    run(workflow, history="h", clock=(later := VirtualClock(70)))
    assert later.seconds == 100


def test_a_history_cut_at_any_byte_carries_on_and_repeats_nothing_recorded():
    def workflow(flow):
        seen = [flow.execute_activity(double, 1), flow.now()]
        flow.sleep(60)
        return [*seen, flow.execute_activity(double, 2), flow.now()]

    def double(n):
        calls.append(n)
        return (n, n)

    calls = []
    assert run(workflow, history="h") == [[1, 1], 0, [2, 2], 60]
    whole = Path("h").read_bytes()
    for cut in range(0, len(whole), 7):
        Path("h").write_bytes(whole[:cut])
        calls.clear()
        assert run(workflow, history="h") == [[1, 1], 0, [2, 2], 60]
        assert len(calls) == 2 - whole[:cut].rpartition(b"\n")[0].count(b'"activity"')


def test_time_and_randomness_are_recorded():
    def workflow(flow):
        return [flow.now(), flow.random()]

    first = run(workflow, history="h", clock=VirtualClock(5))
    assert run(workflow, history="h", clock=VirtualClock(99)) == first != run(workflow, history="other")


@pytest.mark.parametrize("change", [["b", "a"], ["a"], ["a", "b", "c"], ["a", "x"]])
def test_changed_code_is_noticed_even_behind_a_fallback(change):
    def workflow(flow):
        for text in steps:
            try:
                flow.execute_activity(str, text)
            except Exception:
                continue

    steps = ["a", "b"]
    run(workflow, history="h")
    steps, before = change, Path("h").read_bytes()
    with pytest.raises(NondeterminismError, match="records"):
        run(workflow, history="h")
    assert Path("h").read_bytes() == before


def test_keys_differ_between_steps_and_between_runs():
    activity = playing(1, 2, 3, 4)
    for name in ("one", "two"):
        run(lambda flow: [flow.execute_activity(activity) for _ in range(2)], history=name)
    assert len(set(activity.keys)) == 4


@pytest.mark.parametrize(("text", "message"), [('{"history": 2}\n', "version 2"), ("My notes", "not a workflow's")])
def test_another_file_is_refused_and_left_alone(text, message):
    Path("h").write_text(text)
    with pytest.raises(ValueError, match=message):
        run(only(str), history="h")
    assert Path("h").read_text() == text


KILLED = """
import os, pathlib, signal, sys, uuid
from kit.mini.durable import idempotency_key, run
folder, keyed, dies = pathlib.Path(sys.argv[1]), sys.argv[2] == "True", sys.argv[3] == "True"

def send():
    (folder / f"sent-{idempotency_key() if keyed else uuid.uuid4()}").touch()
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)

run(lambda flow: flow.execute_activity(send), history=folder / "history.jsonl")
"""


@pytest.mark.parametrize(("keyed", "sent"), [(False, 2), (True, 1)])
def test_a_kill_after_an_effect_repeats_it_unless_the_receiver_knows_the_key(tmp_path, keyed, sent):
    command = [sys.executable, "-c", KILLED, tmp_path, str(keyed)]
    codes = [subprocess.run([*command, dies], cwd=Path(__file__).parents[2]).returncode for dies in ("True", "False")]
    assert codes == [-signal.SIGKILL, 0]
    assert len(list(tmp_path.glob("sent-*"))) == sent
