import json
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import dspy
import pytest

import kit
from kit import tracking
from kit.errors import KitError
from kit.testing import scripted_lm
from kit.tracking.ui import serve
from tests.tracking.shapes import line


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The address that `kit ui` prints for a store with one evaluation."""
    folder = tmp_path_factory.mktemp("project")
    tracking.track(folder / "mlruns", experiment="project")
    graph = line(ask=lambda state: dict(dspy.Predict("question -> answer")(question=state["question"])))
    rows = [dspy.Example(question="Who wrote the first program?").with_inputs("question")]
    with dspy.context(lm=scripted_lm({"answer": "Ada Lovelace"}, name="tiny-model", price=(3, 15))):
        kit.evaluate(graph, lambda example, prediction: True, rows, name="first-evaluation")
    tracking.untrack()
    command = [Path(sys.executable).with_name("kit"), "ui", "--port", "0", "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_sees_the_run_and_a_trace(url):
    from playwright.sync_api import sync_playwright

    origin, elsewhere = url.partition("/#")[0], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1900, "height": 1000}
        )
        page.set_default_timeout(60_000)
        page.route(
            lambda address: not address.startswith(origin), lambda route: (elsewhere.append(route), route.abort())
        )
        page.goto(url)
        page.get_by_text("first-evaluation").first.wait_for()
        page.screenshot(path="runs.png")
        page.goto(url.replace("/runs", "/traces"))
        page.get_by_text("Who wrote the first program?").first.dispatch_event("click")
        page.get_by_text("tiny-model", exact=True).first.dispatch_event("click")
        page.get_by_text("Your input fields are").first.wait_for()
        page.screenshot(path="trace.png")
        shown = page.get_by_role("dialog").last.inner_text()
        assert "Ada Lovelace" in shown
        assert "$" in shown
    assert elsewhere == []


def test_it_is_on_loopback_and_answers_only_to_its_own_name(url):
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "example.com"}))


def test_no_store_is_an_error_and_makes_none(tmp_path):
    with pytest.raises(KitError, match=r"There are no runs in .*mlruns yet"):
        serve()
    assert list(tmp_path.iterdir()) == []


def test_a_busy_or_impossible_port_is_named(tmp_path):
    (tmp_path / "mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port, cause in ((busy.getsockname()[1], "already in use"), (70000, "0-65535")):
            with pytest.raises(KitError, match=f"port {port}: .*{cause}.*--port"):
                serve(tmp_path, port)
