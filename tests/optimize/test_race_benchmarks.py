from benchmarks import race, race_real
from benchmarks.race_later_tasks import Rules
from kit.optimize.race import Race

SCRIPT = """
from typing import TypedDict
import dspy, kit
from langgraph.graph import START, StateGraph
from kit.testing import scripted_lm

State = TypedDict("State", {"text": str, "label": str})
classify = dspy.Predict("text -> label")
graph = StateGraph(State).add_node("classify", lambda state: {**classify(text=state["text"])})
rows = kit.examples([{"text": f"{n % 2} row {n}", "label": str(n % 2)} for n in range(14)], inputs="text")
task = kit.Task(
    graph=graph.add_edge(START, "classify").compile(),
    metric=lambda example, prediction, trace=None: example.label == prediction.label,
    train=rows[:6], val=rows[6:8], test=rows[8:],
    lm=scripted_lm(lambda prompt: {"label": prompt.inputs["text"][0] if prompt.demos else "?"}, cache=True),
)
"""


def test_race_beats_random_search_on_a_simulated_task_with_a_quarter_of_the_calls():
    ours = race.compile_once(lambda metric, seed: Race(metric, seed=seed, workers=1), Rules(), 50, seed=0)
    stock = race.compile_once(race.STOCK["random-search"], Rules(), 50, seed=0)
    assert 4 * ours["calls"] <= stock["calls"]
    assert ours["score"] >= stock["score"] - 1


def test_the_real_benchmark_counts_each_call_once_however_often_it_is_resumed(tmp_path, capsys):
    (tmp_path / "parity.py").write_text(SCRIPT)
    race_real.main(["parity.py"])
    first = capsys.readouterr().out
    assert "| uncompiled | 0 | 0 | 0.0%" in first
    assert first.count("| 100.0%") == 2
    assert "| race | 0 |" not in first
    next(tmp_path.rglob("race.json")).unlink()
    race_real.main(["parity.py", "--sides", "race"])
    assert capsys.readouterr().out == first

    race_real.main(["parity.py", "--sides", "knn", "nearest-label", "--test", "4"])
    rows = {line.split(" | ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rows["| nearest-label"].endswith("| 0 |") and not rows["| knn"].endswith("| 0 |")
