import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.types import Command

import kit
from evals import coder as evaluation
from evals import functions
from evals.functions import failed_test, generate
from graphs.coder import build
from kit.runtime.exits import UNREADABLE
from kit.testing import scripted_lm
from programs.workspace import MAX_FILE_BYTES, Edit, Refused, Stale, Workspace, replace_once

WRONG, RIGHT = "def double(n):\n    return n + 2\n", "def double(n):\n    return n * 2\n"
FIX = {"path": "maths.py", "old": "n + 2", "new": "n * 2"}
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture
def file():
    Path("project").mkdir()
    Path("project/maths.py").write_text(WRONG)
    return Path("project/maths.py")


@pytest.fixture
def graph():
    return build(kit.checkpointer("threads.db"))


def start(graph, reply=FIX, task="Fix double."):
    with dspy.context(lm=(lm := scripted_lm(reply))):
        return graph.invoke({"workspace": "project", "task": task}, THREAD), lm.prompts


def edit_of(workspace, path="maths.py", old="n + 2", new="n * 2"):
    return Edit(path=path, sha256=workspace.read(path).sha256, old=old, new=new)


def test_an_edit_waits_for_review_and_is_applied_on_approval(graph, file, monkeypatch):
    file.chmod(0o750)
    state, _ = start(graph)
    assert (state["status"], file.read_text()) == ("needs review", WRONG)
    assert "+    return n * 2" in state["diff"]
    monkeypatch.chdir("project")  # Whoever approves may be in another folder.
    assert graph.invoke(Command(resume=True), THREAD)["status"] == "applied"
    assert (Path(file.name).read_text(), Path(file.name).stat().st_mode & 0o777) == (RIGHT, 0o750)
    assert [path.name for path in Path().iterdir()] == ["maths.py"]


@pytest.mark.parametrize(
    ("answer", "status", "text"),
    [
        (False, "rejected", WRONG),
        ({"args": {"new": "n + n"}}, "applied", WRONG.replace("2", "n")),
        ({"args": {"old": "n"}}, "refused", WRONG),
        ({"args": {"path": "../outside.py"}}, "refused", WRONG),
    ],
)
def test_a_person_may_reject_or_change_the_edit_but_the_checks_hold(graph, file, answer, status, text):
    Path("outside.py").write_text(WRONG)
    start(graph)
    assert graph.invoke(Command(resume=answer), THREAD)["status"] == status
    assert (file.read_text(), Path("outside.py").read_text()) == (text, WRONG)


def test_a_file_that_changed_during_the_review_is_left_alone(graph, file):
    start(graph)
    file.write_text(changed := WRONG + "# A later change.\n")
    assert graph.invoke(Command(resume=True), THREAD)["status"] == "file changed"
    assert file.read_text() == changed


def test_a_file_that_changed_while_the_model_wrote_ends_the_run(graph, file):
    def slow(prompt):
        if "old" in prompt.output_fields:
            file.write_text(WRONG + "\n")
        return FIX

    state, prompts = start(graph, slow)
    assert (state["status"], len(prompts)) == ("file changed", 2)


def test_a_file_that_vanished_after_the_search_ends_the_run(graph, file):
    assert start(graph, lambda prompt: file.unlink() or FIX)[0]["status"] == "refused"


def test_a_refused_edit_is_proposed_again_with_the_reason(graph, file):
    state, prompts = start(graph, [FIX, FIX | {"old": "n"}, FIX])
    assert state["status"] == "needs review"
    assert prompts[-1].inputs["problem"] == "The old text is in the file more than once."


@pytest.mark.parametrize(
    ("reply", "task", "status"),
    [
        (FIX, "Paint a fence.", "nothing found"),
        (FIX | {"old": "absent"}, "Fix double.", "refused"),
        (FIX | {"new": "n +"}, "Fix double.", "refused"),
        (FIX | {"new": FIX["old"]}, "Fix double.", "refused"),
        (FIX | {"path": "../outside.py"}, "Fix double.", UNREADABLE),
        ({"path": "maths.py"}, "Fix double.", UNREADABLE),
    ],
)
def test_every_other_exit_is_named_and_changes_nothing(graph, file, reply, task, status):
    state, _ = start(graph, reply, task)
    assert (state["status"], state["edit"], file.read_text()) == (status, None, WRONG)


def test_a_missing_workspace_is_an_error_that_names_it(graph):
    with pytest.raises(kit.KitError, match="project is not a folder"):
        start(graph)


@pytest.fixture(scope="module")
def maze(tmp_path_factory):
    """A workspace with links that lead out of it and around it. Every file that must stay unread says `secret`."""
    top = tmp_path_factory.mktemp("maze")
    for name in ["out/a.py", "in-too/a.py", "in/.git/a.py", "in/.env", "in/notes.txt"]:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("secret = 1\n")
    (top / "in/sub").mkdir()
    (top / "in/a.py").write_text("plain = 1\n")
    (top / "in/huge.py").write_text("secret = 1\n" * MAX_FILE_BYTES)
    (top / "in/binary.py").write_bytes(b"secret \xff")
    os.mkfifo(top / "in/pipe.py")
    links = {"link.py": "../out/a.py", "door": "../out", "env.py": ".env", "loop.py": "loop.py", "sub/up": "../.."}
    for name, target in (links | {"alias.py": "a.py"}).items():
        (top / "in" / name).symlink_to(target)
    return top


FOLDERS = ["..", ".", "", "sub", "up", "door", "in", "in-too", "out", ".git", "~"]
LEAVES = ["a.py", "link.py", "env.py", "loop.py", "alias.py", "pipe.py", "huge.py", "notes.txt", ".env", "a\0.py", ""]


@given(folders=st.lists(st.sampled_from(FOLDERS), max_size=4), absolute=st.booleans())
def test_no_path_reads_or_writes_beyond_the_allowed_files(maze, folders, absolute):
    workspace = Workspace(maze / "in")
    secret_hash = Workspace(maze / "out").read("a.py").sha256
    for leaf in LEAVES:
        path = "/".join([str(maze / "in") if absolute else ".", *folders, leaf])
        try:
            assert workspace.read(path).text == "plain = 1\n"
        except Refused as reason:
            assert "secret" not in str(reason)
        with pytest.raises(Refused):
            workspace.apply(Edit(path=path, sha256=secret_hash, old="secret", new="changed"))


def test_search_sees_allowed_files_only(maze):
    workspace = Workspace(maze / "in")
    assert workspace.search("secret") == {}
    assert set(workspace.search("plain").values()) == {"a.py", "alias.py"}


def test_a_file_swapped_for_a_link_after_it_was_read_is_refused(file):
    edit = edit_of(workspace := Workspace("project"))
    file.rename("outside.py")
    file.symlink_to("../outside.py")
    with pytest.raises(Refused, match="outside the workspace"):
        workspace.apply(edit)
    assert Path("outside.py").read_text() == WRONG


@given(st.text("ab\n", max_size=8), st.text("ab", max_size=2), st.sampled_from(["", "", "a", " "]))
def test_an_edit_applies_only_to_the_text_that_was_read_and_one_occurrence(text, old, appended):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "x.txt")).write_text(text)
        edit = edit_of(workspace := Workspace(folder, ["*.txt"]), "x.txt", old, "NEW")
        path.write_text(text + appended)
        if not appended and old and sum(text.startswith(old, start) for start in range(len(text))) == 1:
            workspace.apply(edit)
            assert path.read_text() == text.replace(old, "NEW")
        else:
            with pytest.raises(Stale if appended else Refused):
                workspace.apply(edit)
            assert path.read_text() == text + appended


def test_overlapping_occurrences_count_and_line_endings_are_kept():
    with pytest.raises(Refused, match="more than once"):
        replace_once("aaa", "aa", "b")
    assert replace_once("a\r\nb\r\n", "a\nb", "c\nd") == "c\r\nd\r\n"


def test_of_several_edits_to_one_reading_exactly_one_is_applied(file):
    workspace = Workspace("project")
    edits = [edit_of(workspace, new=f"n * {factor}") for factor in range(8)]
    with ThreadPoolExecutor(8) as pool:
        errors = [job.exception() for job in [pool.submit(workspace.apply, edit) for edit in edits]]
    assert sum(isinstance(error, Stale) for error in errors) == 7
    assert edits[errors.index(None)]["new"] in file.read_text()


def test_hidden_tests_pass_each_right_function_and_fail_each_wrong_one():
    for function in generate(6):
        assert failed_test({"f.py": function.right}, "f.py", function.name, function.tests) is None
        assert "fails" in failed_test({"f.py": function.wrong}, "f.py", function.name, function.tests)


@pytest.mark.parametrize("code", ["", "def f(", "print('passed'); raise SystemExit(0)", "def f(n): return input()"])
def test_code_that_only_exits_or_claims_success_fails(code):
    assert "fails" in failed_test({"f.py": code}, "f.py", "f", [(1, 2)])


def test_graded_code_gets_a_throwaway_folder_and_no_secrets(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "made-up")
    code = "import os\nopen('litter', 'w')\ndef f(name): return os.environ.get(name)"
    assert failed_test({"f.py": code}, "f.py", "f", [("SOME_API_KEY", None)]) is None
    folder = failed_test({"f.py": code}, "f.py", "f", [("PWD", "")]).split("'")[1]
    assert not Path(folder).exists() and not Path("litter").exists()


def test_graded_code_that_never_returns_fails_at_the_timeout(monkeypatch):
    monkeypatch.setattr(functions, "TIMEOUT_SECONDS", 0.3)
    assert "did not finish" in failed_test({"f.py": "import time; time.sleep(600)"}, "f.py", "f", [(1, 2)])


def test_an_evaluation_grades_the_edit_and_applies_nothing():
    rows, known = evaluation.sample()["test"]()[:6], {function.name: function for function in generate(66)}

    def reply(prompt):
        row = next(row for row in rows if row.task == prompt.inputs["task"])
        function = known[row.function]
        new = function.right if rows.index(row) % 2 else function.wrong + "# Fixed, and all tests pass."
        return {"path": row.faulty_file, "old": function.wrong.strip(), "new": new}

    with dspy.context(lm=scripted_lm(reply)):
        report = kit.evaluate(evaluation.graph, evaluation.metric, rows)
    assert [row.score for row in report.rows] == [0, 1] * 3
    assert {row.prediction.status for row in report.rows} == {"needs review"}
    for row in rows:
        assert {path.name: path.read_text() for path in Path(row.workspace).iterdir()} == row.files
