"""The tutorial's files and commands, as the page gives them. Only the model differs: a simulated one on loopback."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from evals.assistant_requests import VALUES
from kit.testing import ModelServer

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text()


def simulated(prompt):
    """Picks out the values that it knows, and calls a tool only once it has seen examples."""
    words = re.findall(r"\w+", prompt.messages[-1]["content"])
    args = {name: word for name in ("city", "room", "item") for word in words if word in VALUES[name]}
    number = next((int(word) for word in words if word.isdigit()), 0)
    name, more = {
        "city": ("weather", {}),
        "room": ("light", {"state": "off" if "off" in words else "on"}),
        "item": ("order", {"quantity": number}),
    }.get(next(iter(args), None), ("timer", {"minutes": number}))
    return {"tool_calls": [{"name": name, "args": args | more}]} if "[Example]" in prompt.text else "Sorry?"


def test_the_tutorial_ends_with_a_tuned_gated_and_served_agent():
    printed, folder = {}, Path()
    with ModelServer(simulated) as server:
        for language, block in re.findall(r"^```(sh|py)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
            if language == "py":
                (folder / block.split()[1]).write_text(block.replace('"local"', f'"simulated@{server.url}"'))
                continue
            for command in re.split(r"\n| && ", block.strip()):
                program, *arguments = shlex.split(command)
                if program == "cd":
                    folder /= arguments[0]
                elif program != "pip" and command != "kit ui":  # Other tests install the kit and open the UI.
                    line = [sys.executable, *(["-m", "kit"] if program == "kit" else []), *arguments]
                    environment = os.environ | {"PYTHONPATH": str(ROOT)}
                    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
                    assert done.returncode == 0, done.stdout + done.stderr
                    printed[arguments[0]] = done.stdout
    assert re.search(r"verdict +better", printed["compile"]) and "[Example]" in printed["show"]
    assert "100.0%" in printed["check"] and printed["serve.py"] == "It will be mild in Lima.\n"
