import json
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from packaging.version import Version

from kit import tracking
from kit.errors import KitError
from kit.tracking.ui import find_store, first_page, serve
from tests.tracking import compiles

newest_ui = pytest.mark.skipif(Version(mlflow.__version__) < Version("3.19"), reason="An older UI has other pages.")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a compile of each kind, the better one last."""
    folder = tmp_path_factory.mktemp("project")
    tracking.track(folder / "mlruns", experiment="project")
    runs = {kind: getattr(compiles, kind)() for kind in ("interrupted", "unchanged", "worse", "better")}
    tracking.untrack()
    return folder, runs, mlflow.MlflowClient(f"sqlite:///{folder}/mlruns/mlflow.db")


@pytest.fixture(scope="module")
def url(project):
    """The address that `kit ui` prints. It must print no error but for the request that one test has it refuse."""
    command = [sys.executable, "-m", "kit", "ui", str(project[0]), "--port", "0", "--json"]
    errors = project[0] / "errors.txt"
    with errors.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()
    assert [line for line in errors.read_text().splitlines() if "invalid Host header: example.com" not in line] == []


@pytest.fixture(scope="module")
def page(url):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    origin, elsewhere = url.partition("/#")[0], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        context = browser.new_context(viewport={"width": 1280, "height": 800}, base_url=origin, reduced_motion="reduce")
        context.set_default_timeout(90_000)
        context.route(
            lambda address: not address.startswith(origin), lambda route: (elsewhere.append(route), route.abort())
        )
        page = context.new_page()
        page.goto("/")
        yield page
    assert elsewhere == []


def sees(page, *texts):
    """Wait until the page shows every text, and return all that it shows."""
    page.wait_for_function(
        "texts => texts.every(text => document.body.innerText.includes(text))", arg=list(texts), polling=300
    )
    return page.inner_text("body")


def test_the_first_page_has_the_latest_result_in_sight(page, url):
    shown = sees(page, "Better: from 33.3% to 100.0%")
    assert page.url == url and "Welcome to MLflow Assistant" not in shown
    for text in ("Before: 33.3%", "After: 100.0%", "Verdict: better: +66.7 points", r"Spent on compiling: .*\$0\.0"):
        box = page.get_by_text(re.compile(text.replace("+", r"\+"))).first.bounding_box()
        assert box["y"] + box["height"] < 800 and box["x"] + box["width"] < 1280


FINISHED = {"program.json": ["kit-program"], "report.json": ["kit-report"]}
ARTIFACTS = {
    "better": FINISHED
    | {
        "summary.md": ["Better: from", "Rows gained and lost"],
        "summary.txt": ["verdict", "better: +66.7"],
        "changed_rows.md": ["0 rows lost", "8 rows gained", "word200", "WORD200"],
        "predictors.md": ["second:topic->answer", "Before", "produce the fields `answer`", "After", "answer: WORD"],
        "candidates.json": ["uncompiled", "demos from", "winner"],
        "race.png": [],
        "score_against_cost.png": [],
    },
    "worse": FINISHED
    | {
        "summary.md": ["Worse: from 100.0% to 0.0%"],
        "summary.txt": ["worse: -100.0"],
        "changed_rows.md": ["12 rows lost", "0 rows gained", compiles.MARKUP],
        "predictors.md": ["SHOUT", compiles.MARKUP],
    },
    "unchanged": FINISHED
    | {
        "summary.md": ["Unchanged: 33.3%", "the same prompts as before"],
        "summary.txt": ["unchanged: the program"],
        "predictors.md": ["Before and after", "produce the fields `answer`"],
    },
    "interrupted": {"summary.md": ["Interrupted", "Before: 33.3%", "did not finish", "Spent on compiling:"]},
    "before": {
        "summary.md": ["8 rows failed", "WORD200"],
        "rows.json": ["example question", "output answer", "word200", "WORD200"],
        "rows.png": [],
        "report.json": ["kit-report"],
    },
}


def run_of(project, kind):
    _, runs, client = project
    if kind != "before":
        return runs[kind]
    return client.search_runs(["1"], "run_name = 'better: before'")[0].info.run_id


@pytest.mark.parametrize("kind", ARTIFACTS)
def test_every_artifact_is_readable(project, page, kind):
    run = run_of(project, kind)
    assert {file.path for file in project[2].list_artifacts(run)} == ARTIFACTS[kind].keys()
    for name, texts in ARTIFACTS[kind].items():
        page.goto(f"/#/experiments/1/runs/{run}/artifacts/summary.md")
        page.get_by_text(name, exact=True).first.click()
        sees(page, f"{run}/artifacts/{name}", *texts)
        if not texts:
            page.wait_for_function("() => [...document.images].some(image => image.naturalWidth > 500)", polling=300)


@newest_ui
def test_a_changed_row_leads_to_its_trace_with_the_failing_step(project, page):
    page.goto(f"/#/experiments/1/runs/{run_of(project, 'better')}/artifacts/summary.md")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Rows gained and lost").click()
    sees(page := opened.value, "8 rows gained")
    page.get_by_role("link", name="trace", exact=True).first.click()
    page.get_by_role("dialog").get_by_text("second", exact=True).first.dispatch_event("click")
    sees(page, "This step wrote the output that failed", "label: WORD200", "output: word200")
    page.get_by_text("ScriptedLM.__call__", exact=True).first.dispatch_event("click")
    sees(page, "Your input fields are", "$")
    page.close()


@newest_ui
def test_the_search_the_prompts_and_the_rise_are_shown(project, page):
    page.goto(f"/#/experiments/1/runs/{run_of(project, 'better')}/traces")
    assert "Session" not in sees(page, "candidate", "passed", "score", "demos from", "WORD10").replace("Sessions", "")
    page.goto("/#/prompts/better-second-topic-answer")
    sees(page, "Version 1", "Version 2", "After compiling: 100.0%", "answer: WORD")
    page.goto("/#/experiments/1/evaluation-runs")
    sees(page, "Earliest run", "better: after")
    charted = [run for run in project[2].search_runs(["1"]) if "score" in run.data.metrics]
    assert [(run.info.run_name, round(run.data.metrics["score"], 2)) for run in charted[1::-1]] == [
        ("better: before", 0.33),
        ("better: after", 1),
    ]
    assert "better" not in [run.info.run_name for run in charted]


def test_a_project_a_store_or_a_database_can_be_named(project, tmp_path, monkeypatch):
    folder, _, client = project
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    for path in (folder, folder / "mlruns", folder / "mlruns/mlflow.db"):
        assert find_store(path) == (client.tracking_uri, folder / "mlruns")
    assert find_store(None)[0] == "sqlite:///other.db"
    with closing(sqlite3.connect("threads.db")) as database:
        database.execute("CREATE TABLE checkpoints (id)")
    Path("notes.txt").write_text("No database at all. " * 20)
    for name in ("threads.db", "notes.txt"):
        before = Path(name).read_bytes()
        with pytest.raises(KitError, match="is not an MLflow database"):
            serve(name, port=0)
        assert Path(name).read_bytes() == before


def test_without_a_compile_the_first_page_is_an_evaluation_or_the_traces():
    tracking.track()
    assert first_page(mlflow.MlflowClient()) == "#/experiments/1/traces"
    run = compiles.evaluated().run_id
    assert first_page(mlflow.MlflowClient()) == f"#/experiments/1/runs/{run}/artifacts/summary.md"


def test_it_is_on_loopback_and_answers_only_to_its_own_name(url):
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "example.com"}))


def test_no_store_is_an_error_and_makes_none(tmp_path):
    with pytest.raises(KitError, match=r"There are no runs in .*mlruns yet"):
        serve(port=0)
    assert list(tmp_path.iterdir()) == []


def test_a_busy_or_impossible_port_is_named(tmp_path):
    (tmp_path / "mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port, cause in ((busy.getsockname()[1], "already in use"), (70000, "0-65535")):
            with pytest.raises(KitError, match=f"port {port}: .*{cause}.*--port"):
                serve(tmp_path, port)
