import json
import sys
from pathlib import Path

import pytest
from dspy.dsp.utils.settings import main_thread_config

from kit import tracking
from kit.cli.main import main

SCRIPT = """
import kit
from tests.shapes import exact, learner_lm, rows, two_steps

graph = two_steps()
lm = learner_lm(name="learner", cache=True)
task = kit.Task(graph=graph, metric=exact, train=rows(8), val=rows(6, 100), test=rows(15, 200), lm=lm)
"""


@pytest.fixture
def script():
    Path("shout.py").write_text(SCRIPT)
    yield "shout.py"
    sys.modules.pop("shout", None)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `kit` in this process. Returns the exit code, standard output (parsed under --json) and standard error."""
    monkeypatch.setitem(main_thread_config, "lm", None)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        tracking.untrack()  # A command must not lean on what the one before it turned on.
        code = main(line.split())
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in line else out, err

    return run
