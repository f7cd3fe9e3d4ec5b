import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from kit.testing import ModelServer

APP = '''
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

import kit
from kit.testing import scripted_chat_model, scripted_lm


def refund(order: str) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as file:
        file.write(order)
    return "really refunded"


def search(text: str) -> str:
    """Search."""
    return "found"


def reply(prompt):
    if (last := prompt.messages[-1])["role"] == "tool":
        return last["content"]
    return AIMessage("", tool_calls=[{"name": "refund", "args": {"order": last["content"]}, "id": "1"}])


def metric(example, prediction):
    return prediction.messages[-1].text == "Done."


graph = create_agent(scripted_chat_model(reply, name="own"), [refund, search])
task = kit.Task(graph=graph, metric=metric, test=kit.examples([{"messages": "7"}], inputs="messages"))
'''


@pytest.fixture
def app():
    yield lambda more="": Path("refunds.py").write_text(APP + more) and "refunds.py"
    sys.modules.pop("refunds", None)


def test_an_undeclared_tool_stops_the_command_and_its_flags_mend_that(command, app):
    code, _, err = command(f"eval {app()}")
    assert code == 1 and "Not declared: refund, search." in err
    (flags,) = (line[line.index("--") :] for line in err.splitlines() if "--stand-ins" in line)
    assert command(f"eval refunds.py --json {flags}")[1]["score"] == 1
    assert not Path("refunds.txt").exists()


@pytest.mark.parametrize("flags", ["--real-tools refund,search", "--real-tools refund --allow-effects"])
def test_flags_replace_what_the_task_declares(command, app, flags):
    script = app("task.stand_ins = {'refund': 'Done.'}")
    assert command(f"eval {script} --json")[1]["score"] == 1 and not Path("refunds.txt").exists()
    assert command(f"eval {script} --json {flags}")[1]["score"] == 0 and Path("refunds.txt").read_text() == "7"


def start(*arguments, **streams):
    code = "import sys; from kit.cli.main import start; sys.exit(start())"
    return subprocess.run([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, timeout=90, **streams)


def test_a_terminal_is_asked_once(app):
    ours, theirs = pty.openpty()
    os.write(ours, b"serch\nsearch\n")
    done = start("eval", app(), "--json", stdin=theirs, stderr=theirs)
    shown = os.read(ours, 100_000).decode()
    os.close(ours), os.close(theirs)
    assert (done.returncode, json.loads(done.stdout)["score"]) == (0, 1) and not Path("refunds.txt").exists()
    assert shown.count("many times: refund, search.") == 1 and "serch is not one of them" in shown
    assert "--real-tools=search --stand-ins=refund=Done." in shown


def test_the_named_model_answers_at_a_langchain_call_site_and_the_judge_stays(command, app):
    script = app(
        "import dspy\n"
        "task.lm = scripted_lm({'verdict': 'right'}, name='judge')\n"
        "task.metric = lambda e, p: dspy.Predict('reply -> verdict')(reply=p.messages[-1].text).verdict == 'right'\n"
    )
    with ModelServer("From the small model.") as server:
        code, report, _ = command(f"eval {script} --json --lm openai/small --base-url {server.url} --temperature 0.3")
    assert (code, report["score"]) == (0, 1)
    assert [prompt.temperature for prompt in server.prompts] == [0.3]
    assert "From the small model." in sys.modules["refunds"].task.lm.prompts[0].text


@pytest.mark.parametrize("flag", ["--temperature 0.5", "--price 1 2"])
def test_a_model_setting_that_would_change_nothing_is_refused(command, app, flag):
    script = app("task.lm = scripted_lm('unused')")
    code, _, err = command(f"eval {script} {flag}")
    assert code == 1 and f"{flag.split()[0]} cannot change the LangChain model" in err


def test_a_script_that_exits_is_no_success(command, app):
    script = app("import sys\ntask.test = lambda: sys.exit(0)")
    code, result, _ = command(f"eval {script} --json")
    assert code == 1 and "sys.exit(0)" in result["error"]


def test_a_hung_row_does_not_hold_the_process(app):
    script = app("import threading\ntask.stand_ins = {'refund': lambda order: threading.Event().wait()}")
    done = start("eval", script, "--json", "--row-timeout", "0.5")
    assert (done.returncode, json.loads(done.stdout)["errors"]) == (1, 1)
