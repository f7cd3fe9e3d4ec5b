import random

import mlflow
import pytest

import kit
from kit.evaluation.versions import LiveComparison, Version
from tests.shapes import exact, mark, rows, two_steps


def test_two_versions_are_compared_on_the_thumbs_of_their_own_traces(command, lm):
    program = mark(kit.GraphProgram(two_steps()).discover(rows(1)))
    program.save("new.json")
    kit.track()
    tuned, served = kit.load("new.json", two_steps()).graph, []
    kit.evaluate(tuned, exact, rows(2))
    for graph, liked in ((two_steps(), True), (tuned, False)):
        for thread in (0, 0, 1, 2, 3, 4, 5):
            graph.invoke({"question": "word1"}, {"configurable": {"thread_id": f"{liked}{thread}"}})
            served.append((mlflow.get_last_active_trace_id(), liked))
    kit.tracking.flush()
    for trace, liked in served:
        mlflow.log_feedback(trace_id=trace, name="thumbs", value=liked)
        mlflow.log_feedback(trace_id=trace, name="rating", value=5 if trace == served[-1][0] else 1)

    code, result, _ = command("versions --json")
    assert (code, result["verdict"], result["difference"]) == (1, "worse", -1)
    after = result["after"]
    assert (after["program"], after["sources"]) == (program.saved().fingerprint(), ["new.json"])
    assert (after["traces"], after["rated_threads"], result["before"]["program"]) == (7, 6, "untuned")
    code, out, _ = command("versions new.json untuned")
    assert code == 0 and "better: +100.0 points" in out and "at different times" in out
    assert "both need thumbs" in command("versions --thumb rating")[1]
    assert "the same program" in command(f"versions new.json {after['program']}")[2]
    with pytest.raises(kit.KitError, match="Name two programs"):
        kit.compare_versions("new.json")


def test_equal_versions_seldom_get_a_verdict():
    rng = random.Random(0)

    def version(threads):
        return Version("", votes={str(thread): [rng.random() < 0.8] for thread in range(threads)})

    assert sum(LiveComparison(version(60), version(15)).verdict != "unclear" for _ in range(200)) <= 14
