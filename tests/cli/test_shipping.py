import json
import subprocess
import sys
from pathlib import Path

import dspy
import mlflow
import pytest

import kit
from kit import tracking
from kit.evaluation import markdown
from tests.shapes import exact, learner_lm, mark, rows, two_steps

APP = """
import dspy, kit
from kit.testing import scripted_lm
from tests.shapes import chain, exact, learner, rows

respond = dspy.Predict(dspy.Signature("question -> answer", {instructions!r}))

def {node}(state):
    return {{"answer": respond(question=state["question"]).answer}}

def model(prompt):
    return {{"answer": "`x` | <b>@all</b>"}} if prompt.inputs["question"] in {wrong!r} else learner(prompt)

lm = scripted_lm(model, name="learner", price={price!r}, cache={cache!r})
task = kit.Task(graph=chain({node}), metric=exact, train=rows(8), val=rows(6, 100), test=rows(24, 200), lm=lm, {extra})
"""
CHECK = "check app.py --program tuned/app.json"


@pytest.fixture
def app():
    def write(instructions="Answer.", node="ask", wrong=(), price=(1, 2), cache=False, extra=""):
        Path("app.py").write_text(APP.format(**locals()))
        for compiled in Path().glob("__pycache__/app*"):
            compiled.unlink()
        sys.modules.pop("app", None)
        dspy.cache.reset_memory_cache()

    write()
    yield write
    sys.modules.pop("app", None)


@pytest.fixture
def compiled(app, command):
    code, result, _ = command("compile app.py --optimizer labeled --json")
    assert (code, result["after"]["score"]) == (0, 1)
    return result["run_id"]


def failures(command, line):
    code, result, _ = command(f"{line} --json")
    failed = [finding["name"] for finding in result["findings"] if not finding["passed"]]
    assert code == bool(failed) != result["passed"]
    return failed


def test_the_check_fails_on_an_unproven_drop_and_says_which_rows(compiled, app, command):
    code, out, _ = command(f"{CHECK} --summary check.md")
    assert (code, "note" in out) == (0, False)
    assert Path("check.md").read_text().startswith("### The check passed")

    app(wrong=["word200", "word201", "word202", "word203"])
    assert failures(command, f"{CHECK} --summary check.md") == ["score"]
    summary = Path("check.md").read_text()
    assert "83.3%" in summary and "against 100.0% recorded" in summary
    assert "| 3 | 0.00 | `word203` | `WORD203` | `` `x` \\| <b>@all</b> `` |" in summary
    assert failures(command, f"{CHECK} --tolerance 0.2") == []
    assert failures(command, f"{CHECK} --tolerance 0.2 --min-score 0.9") == ["minimum"]
    code, out, _ = command(f"{CHECK} --baseline {compiled}")
    assert code == 1 and "row 3: 1.00 -> 0.00" in out
    assert "For 3 points, give 0.03" in command(f"{CHECK} --tolerance 3")[2]


def test_the_check_fails_on_drift_and_still_writes_its_summary(compiled, app, command):
    for edit, cause in (({"instructions": "Reply."}, "have been edited"), ({"node": "reply"}, "tunes the node 'ask'")):
        app(**edit)
        assert failures(command, f"{CHECK} --summary check.md") == ["drift"]
        assert cause in Path("check.md").read_text()


def test_a_cost_limit_holds_whatever_is_cached(compiled, app, command):
    app(cache=True)
    assert failures(command, f"{CHECK} --max-calls 5") == ["rows"]
    assert failures(command, f"{CHECK} --max-dollars-per-row 1 --max-tokens-per-row 9000") == []
    assert failures(command, f"{CHECK} --max-calls 5") == ["cost"]
    assert failures(command, f"{CHECK} --max-dollars-per-row 0.00001") == ["cost"]
    app(extra="max_tokens_per_row=10")
    assert failures(command, CHECK) == ["cost"]
    app(price=None)
    code, out, _ = command(f"{CHECK} --max-dollars-per-row 1")
    assert code == 1 and "--price" in out


def test_a_program_with_no_recorded_score_needs_a_floor(lm):
    mark(kit.GraphProgram(two_steps()).discover(rows(1))).save("plain.json")
    program = kit.load("plain.json", two_steps())
    with pytest.raises(kit.KitError, match=r"no recorded test score.*--min-score"):
        kit.check(program, exact, rows(6))
    assert kit.check(program, exact, rows(6), min_score=0.3)
    assert not kit.check(program.graph, exact, rows(6), min_score=0.4)


def served(source):
    """The tags of a trace of the program's graph."""
    kit.track()
    graph = kit.load(source, sys.modules["app"].task.graph).graph
    with dspy.context(lm=learner_lm()):
        graph.invoke({"question": "word1"}, {"metadata": {"user": "u1"}})
    tags = tracking.read_trace(mlflow.get_last_active_trace_id()).info.tags
    return tags["kit.program"], tags["kit.program_source"]


def test_promoting_and_rolling_back_are_one_command_each(compiled, command):
    first, _ = served("tuned/app.json")
    assert served(compiled) == served(compiled[:8]) == served(f"runs:/{compiled}") == (first, f"runs:/{compiled}")
    mark(kit.load(compiled, sys.modules["app"].task.graph)).save("other.json")
    second, source = served("other.json")
    assert second != first and source == "other.json"

    assert "now version 1. Program" in command(f"promote {compiled} app@production")[1]
    assert "version 1 already" in command("promote tuned/app.json app@production")[1]
    assert command("promote other.json app@staging --json")[1]["version"] == "2"
    assert "version 2 (it was version 1)" in command("promote app@staging app@production")[1]
    Path("other.json").unlink()
    assert served("app@production") == served("models:/app@production") == (second, "models:/app/2")

    assert "version 1 (it was version 2)" in command("rollback app@production")[1]
    assert served("app@production") == served("models:/app/1") == (first, "models:/app/1")
    assert failures(command, "check app.py --program app@production") == []
    assert "had no version before 1" in command("rollback app@production")[2]

    mlflow.MlflowClient("sqlite:///mlruns/mlflow.db").set_registered_model_alias("app", "production", "2")
    assert command("rollback app@production --json")[1]["version"] == "1"
    for line, cause in {
        "rollback app@prod": "has no alias 'prod'",
        "rollback shop@production": "Nothing is registered as 'shop'",
        "rollback app": "NAME@ALIAS",
        "eval app.py --program 0123456789": "No run has",
        "promote missing.json app@production": "Cannot read missing.json",
    }.items():
        code, _, err = command(line)
        assert code == 1 and cause in err and "Traceback" not in err


def test_a_logged_model_that_was_registered_by_hand_loads(app, command):
    uri = command("compile app.py --optimizer labeled --log-model --json")[1]["model"]
    mlflow.register_model(uri, "logged")
    mlflow.MlflowClient().set_registered_model_alias("logged", "champion", "1")
    assert served("logged@champion")[0] == served(uri)[0] == served("tuned/app.json")[0]


def test_a_worse_program_is_promoted_only_by_force_and_a_masked_one_is_never_served(compiled, command):
    saved = json.loads(Path("tuned/app.json").read_text())
    saved["made_by"]["test"]["after"] = 0.1
    Path("worse.json").write_text(json.dumps(saved))
    assert "tested worse" in command("promote worse.json app@production")[2]
    assert command("promote worse.json app@production --force")[0] == 0

    kit.track()
    key = "sk-" + "a1B2" * 10
    train = [dspy.Example(question=f"my key is {key}", answer="NO").with_inputs("question"), *rows(3)]
    options = {"train": train, "val": rows(3, 9), "optimizer": "labeled", "lm": learner_lm()}
    graph = sys.modules["app"].task.graph
    safe, kept = (kit.compile(graph, exact, **options, keep_personal_data=keep) for keep in (False, True))
    assert kit.load(safe.run_id, graph).saved() == safe.program.saved()
    with pytest.raises(kit.KitError, match="not the one that was tested"):
        kit.load(kept.run_id, graph)
    kept.program.save("kept.json")
    tracking.promote("kept.json", "kept@production")
    assert kit.load("kept@production", graph).saved().fingerprint() == kept.program.saved().fingerprint()


def test_an_alias_loads_in_a_new_process_from_a_moved_folder_without_tracking(compiled, command, tmp_path):
    command("promote tuned/app.json app@production")
    tracking.untrack()
    (moved := tmp_path / "moved").mkdir()
    for name in ("mlruns", "app.py"):
        Path(name).rename(moved / name)
    code = "import app, kit; print(kit.load('app@production', app.task.graph).made_by['run_id'])"
    done = subprocess.run([sys.executable, "-c", code], cwd=moved, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (compiled, "")
    with pytest.raises(kit.KitError, match="there is no store in"):
        kit.load("app@production", two_steps())


def test_text_in_a_summary_stays_in_its_cell():
    cell = markdown.code("a\\|b\n\n# ``c`` " + "sk-" + "a1B2" * 10)
    assert markdown.table(["Text"], [[cell]]).splitlines()[2] == "| ``` a\\\\\\|b # ``c`` [REDACTED] ``` |"
