"""Real training of a tiny model of random weights. `.ci/train` runs these."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dspy
import pytest

import kit
from kit.models.local.trained import Training, sha256_of, trained_folder
from tests.shapes import exact
from tests.training import apps
from tests.training.apps import ANSWER, CALL, requests, words

pytest.importorskip("peft", reason="needs the extra `train`")

SETTINGS = {"epochs": 60, "learning_rate": 0.01}


def trainer(metric, **settings):
    return dspy.BootstrapFinetune(metric, train_kwargs=SETTINGS | settings)


def test_an_agent_learns_its_tool_and_the_loss_falls(base):
    graph = apps.agent(kit.chat_model(base, max_tokens=32, train_kwargs=SETTINGS))
    splits = {"train": requests(40, 10), "test": requests(20, 50)}
    result = kit.compile(graph, CALL, **splits, optimizer="finetune", real_tools=["file"])
    assert result.after.score >= 0.9 and result.comparison.verdict == "better"
    assert result.after.per_row["tokens"] < result.before.per_row["tokens"] / 2
    losses = Training.of(*result.program.trained_files()).losses
    assert losses[-1] < losses[0] / 20


def test_better_together_keeps_the_trained_model_of_a_predictor(base):
    together = dspy.BetterTogether(exact, p=dspy.LabeledFewShot(1), w=trainer(ANSWER))
    splits = {"train": words(40, 10), "val": words(10, 50), "test": words(20, 60)}
    result = kit.compile(apps.predictor(), ANSWER, **splits, lm=base, optimizer=together)
    assert result.program.trained_files() and result.after.score >= 0.9


def test_dspy_alone_can_train_and_use_the_local_model(base):
    chats = [
        {"messages": [{"role": "user", "content": row.question}, {"role": "assistant", "content": row.answer}]}
        for row in words(40, 10)
    ]
    trained = kit.lm(base).finetune(chats, None, SETTINGS).result()
    assert [kit.chat_model(trained).invoke(word).text for word in ("fff 12", "ttt 13")] == ["fruit", "tree"]


@pytest.mark.parametrize(
    "changes",
    [{"_is_fast_in_bfloat16": lambda device: True}, {"_TOKENS_A_PASS": 8, "_SHORT_ROW": 8}],
    ids=["bf16", "long"],
)
def test_the_paths_for_other_hardware_and_long_rows_learn_the_same(changes, checkpoint, tmp_path, monkeypatch):
    from kit.models.local import lora

    def losses():
        plan = lora.batches([([5, 6, 7 + n] * n, [20 + n, 2]) for n in range(1, 9)], 8, 12, 0)
        return list(lora.Trainer(checkpoint, plan, tmp_path / "state", rank=4, learning_rate=0.01, seed=0).steps())

    usual = losses()
    for name, value in changes.items():
        monkeypatch.setattr(lora, name, value)
    assert losses() == pytest.approx(usual, rel=0.05) and usual[-1] < 0.8 * usual[0]


def test_a_rate_that_diverges_is_named(base):
    with pytest.raises(kit.KitError, match="diverged"):
        kit.compile(apps.predictor(), ANSWER, train=words(12), lm=base, optimizer=trainer(ANSWER, learning_rate=1e30))


SCRIPT = """
import dspy, kit
from kit.models.local import lora
from tests.training.apps import ANSWER, predictor, words

lora.SECONDS_BETWEEN_SAVES = 0.1
optimizer = dspy.BootstrapFinetune(ANSWER, train_kwargs={"epochs": 60, "learning_rate": 0.01})
task = kit.Task(graph=predictor(), metric=ANSWER, train=words(40, 10), val=words(4, 50), optimizer=optimizer)
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_command_that_was_stopped_resumes_and_ends_with_the_same_weights(ending, base, monkeypatch):
    Path("task.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    command = [sys.executable, "-m", "kit", "compile", "task.py", "--lm", base]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not list(trained_folder().glob("*/state.pt")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(ending)
    assert not list(trained_folder().glob("*/*.gguf"))
    resumed = subprocess.run(command, capture_output=True, text=True)
    assert resumed.returncode == 0 and "Resuming the training" in resumed.stderr, resumed.stderr
    assert "step 300 of 300: loss" in resumed.stderr

    monkeypatch.setenv("KIT_CACHE_DIR", str(Path("other").resolve()))
    unbroken = kit.compile(
        apps.predictor(), ANSWER, train=words(40, 10), val=words(4, 50), lm=base, optimizer=trainer(ANSWER)
    )
    assert sha256_of(*Path("tuned").glob("*.gguf")) == sha256_of(*unbroken.program.trained_files())
