from pathlib import Path

import pytest

from kit.models import limits
from tests.providers import Providers


def shouts(prompt):
    word = next(iter(prompt.inputs.values()))
    return dict.fromkeys(prompt.output_fields, word.upper())


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    monkeypatch.setattr("kit.track", lambda: None)
    monkeypatch.setattr(limits, "_stated", {})


def test_models_are_compared_in_one_table_and_a_worse_run_exits_1(command, script):
    with Providers(shouts) as good, Providers(lambda prompt: dict.fromkeys(prompt.output_fields, "?")) as bad:
        line = f"eval {script} --limit 8 --lm gpt-4o@{good.url} --lm gpt-4o-mini@{bad.url} --lm mine@{good.url}"
        code, result, _ = command(f"{line} --json --save r.json --rpm mine=60000 --tpm 9000000")
        assert (code, len(good.requests), len(bad.requests)) == (0, 32, 16)
        _, text, _ = command(line)
    first, second, third = result["runs"]
    assert [run["score"] for run in result["runs"]] == [1, 0, 1] and first["comparison"] is None
    assert (second["comparison"]["verdict"], third["comparison"]["verdict"]) == ("worse", "unclear")
    assert first["model_seconds"]["p50"] > 0 and limits.limits_for("openai/mine", None) == limits.Limits(60000, 9e6)
    assert "worse: -100.0" in text.splitlines()[2] and text.splitlines()[3].startswith("openai/mine")

    one, two, three = sorted(Path().glob("r.*.json"))
    assert [command(f"compare {one} {runs}")[0] for runs in (two, three, f"{three} {two}")] == [1, 0, 1]
    code, compared, _ = command(f"compare {two} {one} {three} --json")
    assert code == 0 and compared["runs"][1]["model_seconds"] == first["model_seconds"]


@pytest.mark.parametrize(
    ("flags", "error"), [("--lm a/b --lm a/b", "twice"), ("--lm a/b --lm a/c --price 1 2", "set_")]
)
def test_models_that_cannot_be_compared_are_refused(command, script, flags, error):
    code, _, err = command(f"eval {script} {flags.replace('a/', 'openai/')}")
    assert code == 1 and error in err


def test_other_commands_do_not_silently_keep_one_of_several_models(command, script, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(f"compile {script} --lm local --lm local:x/y")
    assert "--models" in capsys.readouterr().err
