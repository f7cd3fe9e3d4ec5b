"""Race chooses nearest demos and shortcuts by itself. Every model here is simulated."""

import asyncio
import json
import random
from pathlib import Path

import dspy
import pytest

import kit
from kit.evaluation.report import read_report
from kit.testing import scripted_chat_model, scripted_lm
from tests.bridge import chat_shapes
from tests.optimize.topics import METRIC, TOPICS, classifier, copied, copier, requests, splits, words
from tests.shapes import chain


def tuning_of(result):
    return result.program.saved().call_sites[0].tuning


def test_nearest_demos_win_and_a_shortcut_that_only_ties_is_left_out():
    lm = copier()
    result = kit.compile(classifier(), METRIC, lm=lm, workers=1, **splits())
    tuning = tuning_of(result)
    assert result.after.score == 1 and tuning.nearest and not tuning.shortcut, result
    assert len(tuning.pool.demos) == 90 and "nearest of 90 demos" in str(result)
    tested = lm.prompts[-1].messages
    result.program.save("p.json")
    loaded = kit.load("p.json", classifier())
    assert loaded.saved().fingerprint() == result.program.saved().fingerprint()
    for run in (loaded.graph.invoke, lambda state: asyncio.run(loaded.graph.ainvoke(state))):
        with dspy.context(lm=(served := copier())):
            run(dict(splits()["test"][-1].inputs()))
        assert served.prompts[-1].messages == tested
    lines = Path("p.json").read_text().splitlines()
    assert sum('"question": "ask' in line and '"answer"' in line for line in lines) == 90


@pytest.mark.parametrize("module", [dspy.Predict, dspy.ChainOfThought])
def test_a_shortcut_that_beats_the_model_is_chosen_and_reported(module):
    result = kit.compile(classifier(module), METRIC, lm=copier(slips=True), workers=1, **splits())
    [(name, answered)] = result.after.shortcuts.items()
    assert result.after.score >= 0.95 and answered.rows >= 17, result
    assert result.after.usage.total.calls == 20 - answered.rows
    assert f"answered for the model at {name} in {answered.rows} of 20 runs" in str(result)
    result.after.save("report.json")
    assert read_report("report.json").shortcuts == result.after.shortcuts
    assert [record["shortcuts"] for record in result.after.table()].count(name) == answered.rows
    result.program.save("p.json")
    with dspy.context(lm=(lm := copier())):
        loaded = kit.load("p.json", classifier(module))
        assert kit.evaluate(loaded, METRIC, splits()["test"]).shortcuts[name] == answered
        unlike = kit.evaluate(loaded, METRIC, requests(30, 4, language="second"))
    assert not unlike.shortcuts and len(lm.prompts) >= 30


@pytest.mark.parametrize("slips", [False, True])
def test_no_call_pays_for_more_nearest_demos_than_have_helped(slips):
    lm = copier(slips)
    kit.compile(classifier(), METRIC, lm=lm, optimizer=kit.Race(METRIC, rows=400), **splits())
    shown = [len(prompt.demos) for prompt in lm.prompts]
    lists = {str(prompt.demos) for prompt in lm.prompts if len(prompt.demos) > 8 + 4}
    assert 8 in shown and len(lists) <= 6  # Those are fixed ones: nearest demos would differ in each call.


def test_a_chat_model_gets_a_shortcut_too():
    model = scripted_chat_model(lambda prompt: copied(prompt, slips=True))
    result = kit.compile(chat_shapes.an_agent(model), METRIC, workers=1, **splits())
    assert result.after.score >= 0.95 and tuning_of(result).shortcut and result.after.usage.total.calls <= 3, result


def test_open_answers_get_nearest_demos_but_no_shortcut():
    train = [row.copy(answer=f"{row.answer} {number}") for number, row in enumerate(requests(90, 1))]
    graph = chain(("n", kit.node(dspy.Predict("question -> answer"))))
    race = kit.Race(METRIC, workers=1)
    result = kit.compile(graph, METRIC, lm=copier(), train=train, val=requests(30, 2), optimizer=race)
    assert tuning_of(result).nearest and not any("shortcut" in entry.name for entry in race.history)


def test_no_call_is_spent_on_a_pool_whose_neighbours_tell_nothing():
    rng = random.Random(0)
    train = [row.copy(answer=rng.choice(TOPICS)) for row in requests(90, 1)]
    race = kit.Race(METRIC, workers=1, rows=40)
    kit.compile(classifier(), METRIC, lm=copier(), train=train, val=requests(12, 2), optimizer=race)
    assert len(race.history) > 1 and not any("nearest" in entry.name for entry in race.history)


def test_personal_data_is_replaced_in_a_pool_and_a_row_still_never_sees_itself():
    train = [row.copy(question=f"{row.question} {words(n, 1)[0]}@mail.org") for n, row in enumerate(requests(90, 1))]
    lm = copier()
    result = kit.compile(classifier(), METRIC, lm=lm, train=train, val=requests(30, 2), workers=1)
    assert tuning_of(result).pool and "@mail.org" not in result.program.saved().text()
    assert any("made-up values" in note for note in result.notes)
    kit.evaluate(result.program, METRIC, train[:10], lm=(lm := copier()), workers=1)
    for row, prompt in zip(train[:10], lm.prompts, strict=True):
        assert prompt.demos and json.dumps(prompt.messages).count(row.question.rpartition(" ")[0]) == 1


@pytest.mark.parametrize(("rows", "downloads"), [(90, 0), (120, 1)])
def test_only_a_large_compile_wants_the_download_and_it_can_do_without(monkeypatch, rows, downloads):
    asked = []

    def offline(name, process):
        asked.append(name)
        raise kit.KitError("No connection.")

    monkeypatch.delenv("KIT_EMBEDDER")
    monkeypatch.setattr("kit.models.embedders._local", offline)
    result = kit.compile(classifier(), METRIC, lm=copier(), train=requests(rows, 1), val=requests(20, 2), workers=1)
    assert tuning_of(result).pool.embedder == "lexical" and len(asked) == downloads
    assert sum("No connection." in note for note in result.notes) == downloads


@pytest.mark.parametrize(
    ("embedder", "message"), [("minilm", "no embedder 'minilm'"), (3, "must be"), (dict, "must be")]
)
def test_a_wrong_embedder_is_refused_before_any_call(embedder, message):
    lm = scripted_lm({"answer": TOPICS[0]})
    with pytest.raises(kit.KitError, match=message):
        kit.compile(classifier(), METRIC, lm=lm, embedder=embedder, **splits())
    assert not lm.prompts
