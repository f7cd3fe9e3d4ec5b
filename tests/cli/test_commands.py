import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import pytest

from kit.testing import ModelServer

ROOT = Path(__file__).parents[2]


def test_compile_eval_and_compare_leave_their_record(command, script):
    code, result, err = command(f"compile {script} --log-model --json")
    assert (code, result["comparison"]["verdict"], result["after"]["rows"]) == (0, "better", 15)
    assert "Estimate: about" in err and f"store is {Path('mlruns').resolve()}. See it with: kit ui\n" in err
    run = mlflow.get_run(result["run_id"])
    assert run.data.metrics["score_after"] == 1 and run.data.metrics["calls"] == result["usage"]["calls"]
    assert "**Verdict:** better: +66.7 points" in run.data.tags["mlflow.note.content"]
    assert {"model", "program_hash", "test_hash"} <= run.data.params.keys()
    artifacts = {file.path for file in mlflow.artifacts.list_artifacts(run_id=result["run_id"])}
    assert {"program.json", "predictors.md", "candidates.json", "race.png", "score_against_cost.png"} <= artifacts
    assert len(mlflow.genai.search_prompts()) == 2
    assert mlflow.pyfunc.load_model(result["model"]).predict({"question": "new"})["answer"] == "NEW"

    _, plain, _ = command(f"eval {script} --json --save plain.json")
    _, tuned, _ = command(f"eval {script} --json --program tuned/shout.json")
    assert (tuned["score"], tuned["usage"]["calls"], tuned["complete"]) == (1, 0, True)
    traces = mlflow.search_traces(run_id=plain["run_id"], return_type="list")
    assert sorted(trace.search_assessments("score")[0].value for trace in traces) == [0] * 10 + [1] * 5
    code, text, _ = command(f"compare plain.json {tuned['run_id'][:8]}")
    assert code == 0 and text.startswith("better: +66.7 points") and "answer='WORD200'" in text


def test_a_compile_that_finds_nothing_keeps_the_saved_program(command, script):
    Path("good.json").write_text("an earlier program")
    code, result, _ = command(f"compile {script} --max-calls 40 --workers 1 --out good.json --json")
    assert (code, result["changed"], result["program"]) == (1, False, None)
    assert Path("good.json").read_text() == "an earlier program"


def test_a_graph_needs_no_script(command, script):
    for name, start in (("train", 0), ("test", 50)):
        Path(f"{name}.csv").write_text(
            "Question;Label\n" + "".join(f"word{n};WORD{n}\n" for n in range(start, start + 9))
        )
    Path("app.py").write_text("import dspy\nfrom shout import graph, task\ndspy.configure(lm=task.lm)\n")
    Path("grading.py").write_text("def same(example, prediction):\n    return example.label == prediction.answer\n")
    data = "--train train.csv --test test.csv --inputs question"
    code, result, _ = command(f"compile app.py:graph {data} --metric grading.py:same --optimizer bootstrap --json")
    assert (code, result["after"]["score"]) == (0, 1)
    assert command(f"eval app.py:graph {data} --metric exact:answer=label --limit 4 --json")[1]["rows"] == 4


def test_a_budget_makes_eval_fail_with_a_partial_report(command, script):
    code, report, _ = command(f"eval {script} --max-calls 6 --workers 1 --json")
    assert (code, report["complete"], report["rows"], report["usage"]["calls"]) == (1, False, 3, 6)


def test_a_stated_price_lets_a_dollar_cap_be_kept(command, script):
    assert "--price" in command(f"eval {script} --max-dollars 1")[2]
    code, report, _ = command(f"eval {script} --max-dollars 1 --price 2 0 --json")
    assert code == 0 and report["usage"]["dollars"] == pytest.approx(report["usage"]["input_tokens"] * 2e-6)


def test_a_model_that_refuses_a_thread_gets_one_message(command, script):
    with ModelServer("Hello.", models=["right"]) as server:
        code, _, err = command(f"run {script} -i question=a --thread t --lm wrong@{server.url}")
    assert code == 1 and "The model wrong does not exist" in err and "Traceback" not in err


def test_show_prints_the_graph_and_the_exact_prompts(command, script):
    code, text, _ = command(f"show {script}")
    assert code == 0 and "first -> second" in text and "Predictor second:topic->answer" in text
    prompt = sys.modules["shout"].task.lm.prompts[0]
    assert prompt.messages[0]["content"].splitlines()[0] in text


def test_init_overwrites_nothing(command):
    Path("new/evals").mkdir(parents=True)
    Path("new/evals/multihop.py").write_text("mine")
    _, result, _ = command("init new --json")
    assert result["kept"] == ["evals/multihop.py"] and "graphs/multihop.py" in result["created"]
    assert Path("new/evals/multihop.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval missing.py", "no Python file missing.py"),
        ("eval empty.py", "defines no task"),
        ("eval broken.py", "broken.py, line 2, failed on import: ModuleNotFoundError"),
        ("eval shout.py:grph", "nothing named 'grph'"),
        ("eval shout.py:graph --inputs question", "no metric"),
        ("eval shout.py --test empty.py/none.csv", "none.csv"),
        ("eval shout.py --test rows.csv", "question"),
        ("eval shout.py --metric exakt", "is no metric"),
        ("eval shout.py --program rows.csv", "not JSON"),
        ("eval shout.py --lm nobody", "nobody"),
        ("compile shout.py --out rows.csv/p.json", "Cannot write rows.csv/p.json"),
        ("compile shout.py --optimizer labeled --teacher-lm local", "no use for a teacher"),
        ("compare a.json b.json", "Cannot read a.json"),
        ("compare 1f2e 3d4c", "There are no runs in"),
        ("eval exits.py", "exits.py, line 1, exits on import"),
        ("eval unclosed.py", "unclosed.py, line 1, is not valid Python"),
    ],
)
def test_bad_input_gets_one_message(line, message, command, script):
    Path("empty.py").touch()
    Path("exits.py").write_text("raise SystemExit(0)\n")
    Path("unclosed.py").write_text("task = (\n")
    Path("broken.py").write_text("\nimport not_installed\n")
    Path("rows.csv").write_text("text,answer\na,b\n")
    code, out, err = command(line)
    assert (code, out) == (1, "") and message in err and "Traceback" not in err


def test_help_imports_no_heavy_library():
    code = "import sys, kit.cli.main as m; m.parser(); print({'dspy', 'langgraph', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


LOGGED = """
import kit
from kit.testing import scripted_lm
from tests.shapes import exact, learner, rows, two_steps

def logged(prompt):
    with open("calls.log", "a") as log:
        log.write(".")
    return learner(prompt)

lm = scripted_lm(logged, name="logged", cache=True, delay=0.02)
task = kit.Task(graph=two_steps(), metric=exact, train=rows(8), val=rows(9, 100), test=rows(6, 200), lm=lm)
"""


def test_a_killed_compile_carries_on_to_the_same_program():
    def start(folder):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "job.py").write_text(LOGGED)
        Path(folder, "calls.log").touch()
        env = os.environ | {"DSPY_CACHEDIR": "cache", "PYTHONPATH": str(ROOT)}
        return subprocess.Popen(
            [sys.executable, "-m", "kit", "compile", "job.py", "--workers", "2"], cwd=folder, env=env
        )

    def calls(folder):
        return Path(folder, "calls.log").stat().st_size

    assert start("whole").wait() == 0
    for ending, share, code in ((signal.SIGINT, 0.4, 130), (signal.SIGKILL, 0.7, -9)):
        process = start("cut")
        while calls("cut") < share * calls("whole") and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(ending)
        assert process.wait() == code
    assert start("cut").wait() == 0
    cut, whole = (json.loads(Path(f"{name}/tuned/job.json").read_text()) for name in ("cut", "whole"))
    assert cut["made_by"].pop("run_id") != whole["made_by"].pop("run_id") and cut == whole
    assert calls("whole") <= calls("cut") <= calls("whole") + 4
