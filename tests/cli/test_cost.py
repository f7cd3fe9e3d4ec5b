import sys
from pathlib import Path

import mlflow
import pytest

SCRIPT = """
import kit
from kit.testing import scripted_lm
from tests.optimize.priced import CHEAP, DEAR, able, only_picks
from tests.shapes import exact, rows, two_steps

large = scripted_lm(able, name="large", price=DEAR, cache=True)
models = [large, scripted_lm(only_picks, name="small", price=CHEAP, cache=True)]
splits = dict(train=rows(6), val=rows(6, 100), test=rows(6, 200))
task = kit.Task(graph=two_steps(), metric=exact, lm=large, models=models, goal="cost", **splits)
"""


@pytest.fixture
def job():
    Path("job.py").write_text(SCRIPT)
    yield "job.py"
    sys.modules.pop("job", None)


def test_a_cheaper_program_is_saved_logged_and_loaded_with_the_tasks_models(command, job):
    code, result, _ = command(f"compile {job} --log-model --json")
    assert (code, result["program"]) == (0, "tuned/job.json") and result["cost"]["saving"]["share"] > 0.4
    run = mlflow.get_run(result["run_id"])
    assert run.data.metrics["saving"] == result["cost"]["saving"]["share"] and run.data.params["goal"] == "cost"
    assert mlflow.pyfunc.load_model(result["model"]).predict({"question": "new"})["answer"] == "NEW"
    _, report, _ = command(f"eval {job} --program tuned/job.json --json")
    assert report["score"] == 1 and report["per_row"] == result["after"]["per_row"]


def test_a_saved_program_gives_way_only_to_a_cheaper_one_or_to_a_point_that_was_asked_for(command, job, monkeypatch):
    monkeypatch.setattr("kit.track", lambda: None)
    command(f"compile {job}")
    first = Path("tuned/job.json").read_text()
    code, text, _ = command(f"compile {job}")
    assert code == 0 and "Kept tuned/job.json as it was, because the new program is no cheaper" in text
    code, text, _ = command(f"compile {job} --point 0")
    assert code == 0 and "worse: the test shows a loss" in text and Path("tuned/job.json.1.bak").read_text() == first
    code, _, err = command(f"compile {job} --point 40")
    assert code == 1 and "There is no point 40" in err
