import sys
from pathlib import Path

import pytest

SCRIPT = """
import dspy, kit
from kit.testing import scripted_lm
from tests.shapes import chain, exact, rows

class Sets:
    def compile(self, student, *, trainset):
        for predictor in student.predictors():
            predictor.signature = predictor.signature.with_instructions("{right}")
        return student

def simulated(prompt):  # Right on as many rows in ten as its instructions say.
    word, right = prompt.inputs["question"], prompt.instructions
    return dict(answer=word.upper() if int(word[-1]) < (int(right) if right.isdigit() else 3) else word)

graph = chain(("{node}", kit.node(dspy.Predict(dspy.Signature("question -> answer", "{source}")))))
task = kit.Task(graph=graph, metric=exact, optimizer=Sets(), lm=scripted_lm(simulated), {splits})
"""
OUT = Path("tuned/job.json")


@pytest.fixture
def compiled(command, monkeypatch):
    monkeypatch.setattr("kit.track", lambda: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(right, flags="--json", node="a", source="Shout.", splits="train=rows(4), test=rows(10, 100)"):
        Path("job.py").write_text(SCRIPT.format(right=right, node=node, source=source, splits=splits))
        try:
            return command(f"compile job.py --workers 1 {flags}")[:2]
        finally:
            sys.modules.pop("job", None)

    return run


@pytest.mark.parametrize("right", [0, 2])
def test_a_first_compile_that_tests_worse_is_not_saved(compiled, right):
    code, result = compiled(right)
    assert (code, result["program"], OUT.exists()) == (1, None, False) and "worse" in result["not_saved"]


@pytest.mark.parametrize(
    ("splits", "split"),
    [
        ("train=rows(4), test=rows(10, 100)", "test"),
        ("train=rows(4), val=rows(10, 100)", "val"),
        ("train=rows(40)", "val"),
    ],
)
def test_a_lower_score_never_replaces_the_saved_program(compiled, splits, split):
    assert compiled(10, splits=splits)[0] == 0
    best = OUT.read_text()
    code, result = compiled(5, splits=splits)
    previous = result["previous"]
    assert (code, result["program"], OUT.read_text()) == (1, None, best)
    assert (previous["split"], previous["score"]) == (split, 1) and previous["comparison"]["difference"] < 0


def test_a_higher_score_replaces_it_and_the_text_gives_both(compiled):
    compiled(5)
    old = OUT.read_text()
    code, text = compiled(10, flags="")
    assert code == 0 and OUT.read_text() != old
    assert f"On the same test rows, {OUT} scores 50.0% and the new program 100.0%" in text


@pytest.mark.parametrize("change", ["damaged", "node", "source"])
def test_a_file_that_cannot_be_scored_is_copied_aside(compiled, change):
    compiled(10)
    if change == "damaged":
        OUT.write_text(OUT.read_text()[:40])
    old = OUT.read_text()
    Path("tuned/job.json.1.bak").write_text("older")
    code, result = compiled(5, **{} if change == "damaged" else {change: "edited"})
    assert (code, result["program"]) == (0, str(OUT)) and result["previous"]["problem"]
    assert Path(result["previous"]["backup"]).read_text() == old != OUT.read_text()
    assert Path("tuned/job.json.1.bak").read_text() == "older"


@pytest.mark.parametrize(
    ("splits", "calls"),
    [("train=rows(4), test=rows(10, 100)", 8), ("train=rows(4), test=rows(10, 100)", 30), ("train=rows(20)", 28)],
)
def test_an_unfinished_comparison_saves_nothing_over_a_file(compiled, splits, calls):
    compiled(5, splits=splits)
    old = OUT.read_text()
    code, result = compiled(10, f"--json --max-calls {calls}", splits=splits)
    assert (code, result["program"], OUT.read_text()) == (1, None, old) and result["usage"]["calls"] <= calls
