import shutil
from pathlib import Path

import mlflow
import pytest

import kit
from kit.errors import Halt
from kit.temporal.rows import models
from kit.tracking import log_model
from kit.tracking.promotion import promote
from tests.training import apps
from tests.training.apps import ANSWER, words


def compiled(base):
    return kit.compile(apps.predictor(), ANSWER, train=words(6), val=words(2, 6), lm=base, optimizer="finetune")


def test_weights_move_with_the_project_and_any_other_file_is_refused(base, lessons, monkeypatch):
    program = compiled(base).program
    program.save("project/tuned/sort.json")
    [original] = program.trained_files()
    assert str(original.parent) not in Path("project/tuned/sort.json").read_text()
    original.unlink()
    shutil.move("project", "moved")
    loaded = kit.load("moved/tuned/sort.json", apps.predictor())
    assert loaded.graph.invoke({"question": "fff"})["answer"] in ("fruit", "tree")
    loaded.save("again/sort.json")
    assert Path("again/sort.json").read_text() == Path("moved/tuned/sort.json").read_text()

    file = Path("again", original.name)
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, message in (
        (file.read_bytes()[:-1] + b"x", "has changed"),
        (pointer, "git lfs pull"),
        (None, "missing"),
    ):
        file.write_bytes(content) if content else file.unlink()
        with pytest.raises(kit.KitError, match=message):
            kit.load("again/sort.json", apps.predictor())


def test_mlflow_has_the_curve_and_serves_the_weights_from_a_run_an_alias_and_a_model(base, lessons, monkeypatch):
    kit.track()
    result = compiled(base)
    [file], client = result.program.trained_files(), mlflow.MlflowClient()
    assert [(m.step, m.value) for m in client.get_metric_history(result.run_id, "training_loss")] == [(1, 2), (2, 1)]
    assert {file.name, "training_loss.png"} <= {each.path for each in client.list_artifacts(result.run_id)}
    assert all(trace.info.state == "OK" for trace in mlflow.search_traces(return_type="list", include_spans=False))

    result.program.save("tuned/sort.json")
    promote("tuned/sort.json", "sort@production")
    Path("app.py").write_text("from tests.training.apps import predictor\n\ngraph = predictor()\n")
    uri = log_model("app.py:graph", "tuned/sort.json")
    answer = result.program.graph.invoke({"question": "fff"})
    shutil.rmtree("tuned")
    for number, source in enumerate([result.run_id, "sort@production", uri]):
        monkeypatch.setenv("KIT_CACHE_DIR", str(Path(f"cache{number}").resolve()))
        [fetched] = kit.load(source, apps.predictor()).trained_files()
        assert fetched != file and fetched.read_bytes() == file.read_bytes()
    assert mlflow.pyfunc.load_model(uri).predict({"question": "fff"}) == answer


def test_a_worker_finds_the_weights_or_says_where_to_put_them(base, lessons):
    [trained] = compiled(base).program.binding().models.values()
    reference = models.reference(trained)
    assert models.resolve(reference, []).weights_digest == trained.weights_digest
    trained.trained_file.unlink()
    with pytest.raises(Halt, match="there is no tuned/"):
        models.resolve(reference, [])


def test_a_saved_program_replays_the_replies_of_its_test(base, lessons):
    graph = apps.agent(kit.chat_model(base, max_tokens=24))
    splits = {"train": apps.requests(6), "test": apps.requests(2, 6), "real_tools": ["file"]}
    kit.compile(graph, apps.CALL, **splits, lm=base, optimizer="finetune").program.save("tuned.json")
    report = kit.evaluate(kit.load("tuned.json", graph), apps.CALL, splits["test"], real_tools=["file"])
    assert (report.usage.calls, report.usage.replayed.calls) == (0, 2)
