import time

import psutil
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

import kit
from kit.runtime.shell import shell


def graph_of(tool, saver):
    builder = StateGraph(dict).add_node("run", lambda state: {"output": tool(state["command"])})
    return builder.add_edge(START, "run").compile(checkpointer=saver)


def on(thread):
    return {"configurable": {"thread_id": thread}}


def ended(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


@pytest.fixture(params=[False, True], ids=["stateless", "persistent"])
def persistent(request):
    return request.param


def test_commands_need_approval_by_default(tmp_path):
    graph = graph_of(shell(tmp_path), InMemorySaver())
    assert graph.invoke({"command": "touch made"}, on("t"))["__interrupt__"][0].value["args"] == {
        "command": "touch made"
    }
    assert not (tmp_path / "made").exists()
    assert graph.invoke(Command(resume=True), on("t"))["output"] == "[exit status 0]"
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("printf 'no newline'", "no newline"),
        ("echo out; echo err >&2; false", "out\nerr\n[exit status 1]"),
        ("echo bye; exit 3", "bye\n[exit status 3]"),
        ("cat; echo 'no input'", "no input\n"),
        ("cat <<END\n'quoted' $((1 + 1))\nEND", "'quoted' 2\n"),
        (r"printf 'caf\xc3\xa9 \xff'", "café \ufffd"),
        ("exec >/dev/null; echo hidden", "[exit status 0]"),
    ],
)
def test_output_and_status(tmp_path, persistent, command, expected):
    assert shell(tmp_path, persistent=persistent, approve=False)(command) == expected


def test_an_unclosed_quote_is_an_error_and_keeps_the_state(tmp_path):
    run = shell(tmp_path, persistent=True, approve=False)
    run("x=1")
    assert run("echo 'oops").endswith("[exit status 2]")
    assert run("echo $x") == "1\n"


def test_only_a_persistent_shell_keeps_state(tmp_path, persistent):
    run = shell(tmp_path, persistent=persistent, approve=False)
    run("mkdir sub; cd sub; x=1")
    assert run("echo $PWD $x") == (f"{tmp_path}/sub 1\n" if persistent else f"{tmp_path}\n")


def test_the_environment_holds_only_what_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")
    output = shell(tmp_path, approve=False, env={"MODE": "test"})("env")
    assert "MODE=test" in output and "hunter2" not in output


def test_a_timeout_kills_the_process_group_and_says_so(tmp_path, persistent):
    run = shell(tmp_path, persistent=persistent, approve=False, timeout=1)
    result = run("x=1; sleep 60 & echo $!; wait")
    assert "killed after 1 seconds" in result["message"]
    assert ended(int(result["message"].split()[-1]))
    assert ("was restarted" in run("echo $x")) == persistent
    assert run("echo again") == "again\n"


def test_each_thread_has_its_own_shell_and_is_told_when_it_is_gone(tmp_path):
    saver = InMemorySaver()
    graph = graph_of(shell(tmp_path, persistent=True, approve=False), saver)
    job = int(graph.invoke({"command": "x=1; sleep 60 & echo $!"}, on("a"))["output"])
    assert graph.invoke({"command": "echo x$x"}, on("b"))["output"] == "x\n"
    assert graph.invoke({"command": "echo x$x; kill $!"}, on("a"))["output"] == "x1\n"
    assert ended(job)
    after_restart = graph_of(shell(tmp_path, persistent=True, approve=False), saver)
    assert "was restarted" in after_restart.invoke({"command": "echo $x"}, on("a"))["output"]


def test_a_flood_of_output_is_bounded(tmp_path):
    preview = shell(tmp_path, approve=False)("echo first; yes | head -c 20000000; echo last")
    assert preview.startswith("first") and preview.endswith("last\n") and "[199" in preview


def test_a_missing_workspace_is_refused(tmp_path):
    with pytest.raises(kit.KitError, match="not a folder"):
        shell(tmp_path / "missing")
