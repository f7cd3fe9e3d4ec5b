from importlib.metadata import version
from pathlib import Path

import dspy
import pytest

import kit
from evals import coder as alone
from evals import supervisor as supervised
from graphs.supervisor import build
from kit.runtime.threads import Threads
from kit.testing import scripted_lm
from programs.drafts import checked_out

WRONG, RIGHT = "def double(n):\n    return n + 2\n", "def double(n):\n    return n * 2\n"
TASK = {"workspace": "project", "task": "Fix double."}


@pytest.fixture(autouse=True)
def file():
    Path("project").mkdir()
    Path("project/app.py").write_text("from maths import double\n")
    Path("project/maths.py").write_text(WRONG)
    return Path("project/maths.py")


def threads(**options):
    return Threads(build(checkpointer=kit.checkpointer("threads.db"), **options))


def playing(*verdicts, first_path="maths.py"):
    """A worker that is wrong until it gets a note, and a supervisor that gives these verdicts and then continues."""
    left = list(verdicts)

    def reply(prompt):
        noted = "Note: Look again." in prompt.inputs["task"]
        if "verdict" in prompt.output_fields:
            if isinstance(verdict := left.pop(0) if left else "continue", Exception):
                raise verdict
            return {"verdict": verdict, "note": "Look again."}
        if "from maths" in prompt.inputs.get("code", ""):
            return {"old": "double", "new": "triple"}
        return {"path": "maths.py" if noted else first_path, "old": "n + 2", "new": "n * 2" if noted else "n - 2"}

    return scripted_lm(reply)


def asked(lm, field):
    return [prompt.inputs for prompt in lm.prompts if field in prompt.output_fields]


def test_a_redone_edit_starts_from_the_old_files_on_a_fork_and_only_the_accepted_one_reaches_the_project(file):
    with dspy.context(lm=(lm := playing("continue", "redo edit"))):
        thread = threads().run(TASK)
    assert [given["code"].strip() for given in asked(lm, "old")] == [WRONG.strip()] * 2
    assert len(asked(lm, "path")) == 1
    assert (thread.status, thread.values["at"]["changes"], file.read_text()) == ("waiting", {"maths.py": RIGHT}, WRONG)
    assert not list(Path(".kit/drafts").iterdir())

    history = kit.checkpointer("threads.db").list({"configurable": {"thread_id": thread.values["at"]["thread"]}})
    states = [saved.checkpoint["channel_values"] for saved in history]
    assert [state["new"] for state in states if state.get("status") == "applied"] == ["n * 2", "n - 2"]

    assert threads().approve(thread.id).values["status"] == "applied"
    assert file.read_text() == RIGHT


@pytest.mark.parametrize(("verdicts", "edits"), [(["redo choose"], 1), (["continue", "redo choose"], 2)])
def test_going_back_to_the_choice_of_file_undoes_what_followed(verdicts, edits):
    with dspy.context(lm=(lm := playing(*verdicts, first_path="app.py"))):
        state = threads().run(TASK).values
    assert (state["at"]["changes"], len(asked(lm, "old"))) == ({"maths.py": RIGHT}, edits)
    assert [step["name"] for step in state["steps"]] == ["choose", "edit"]


@pytest.mark.parametrize(
    ("verdicts", "status", "edits"),
    [
        (["stop"], "stopped", 0),
        (["continue", "stop"], "stopped", 1),
        (["continue", *["redo edit"] * 3], "out of retries", 3),
        (["continue", "perhaps", "perhaps"], "unreadable reply", 1),
    ],
)
def test_what_the_supervisor_does_not_accept_is_never_offered(file, verdicts, status, edits):
    if edits > 2 and version("langgraph").startswith("1.2."):
        pytest.skip("LangGraph 1.2 refuses a second update of one checkpoint, so a step is redone only once.")
    with dspy.context(lm=(lm := playing(*verdicts))):
        thread = threads().run(TASK)
    assert (thread.status, thread.values["status"], thread.values["edit"]) == ("done", status, None)
    assert (len(asked(lm, "old")), file.read_text()) == (edits, WRONG)


def test_a_worker_that_fails_can_be_sent_back():
    def reply(prompt):
        if "verdict" in prompt.output_fields:
            return {
                "verdict": "redo edit" if "failed: refused" in prompt.inputs["steps"][-1] else "continue",
                "note": "+",
            }
        return {"path": "maths.py", "old": "+" if "Note: +" in prompt.inputs["task"] else "absent", "new": "*"}

    with dspy.context(lm=scripted_lm(reply)):
        assert threads().run(TASK).values["at"]["changes"] == {"maths.py": RIGHT}
        assert threads().run(TASK | {"task": "Zebra."}).values["status"] == "nothing found"


def test_a_run_that_failed_after_a_roll_back_goes_on_in_a_new_graph():
    with dspy.context(lm=(lm := playing("continue", "redo edit", RuntimeError("Down.")))):
        with pytest.raises(Exception, match="Down"):
            threads().run(TASK, "t")
        assert threads().resume("t").values["at"]["changes"] == {"maths.py": RIGHT}
    assert len(asked(lm, "old")) == 2


def test_a_draft_records_new_changed_and_deleted_files_and_can_be_put_back():
    with checked_out("project", "draft", {}) as changes:
        Path("draft/app.py").unlink()
        Path("draft/new.py").write_bytes(b"x = 1\r\n")
    assert changes == {"app.py": None, "new.py": "x = 1\r\n"}
    for given, names in (changes, ["maths.py", "new.py"]), ({}, ["app.py", "maths.py"]):
        with checked_out("project", "draft", given) as after:
            assert sorted(path.name for path in Path("draft").iterdir()) == names
        assert after == given


def test_the_hidden_tests_grade_the_same_rows_with_and_without_it_and_no_thread_is_kept():
    def reply(prompt):
        given = prompt.inputs
        match prompt.output_fields:
            case ["path"]:
                return {"path": next(line.partition(":")[0] for line in given["matches"] if "def " in line)}
            case ["old", "new"]:
                return {"old": "n - ", "new": "n + " if "Note: Add." in given["task"] else "n * "}
        return {"verdict": "redo edit" if "n *" in given["steps"][-1] else "continue", "note": "Add."}

    kept = Threads(supervised.graph).list()
    rows = [row for row in alone.sample()["test"]() if "plus" in row.task][:2]
    reports = [
        kit.evaluate(each.task.graph, each.task.metric, rows, lm=scripted_lm(reply)) for each in (alone, supervised)
    ]
    assert [report.score for report in reports] == [0, 1]
    assert kit.compare(*reports).difference == 1
    assert Threads(supervised.graph).list() == kept
