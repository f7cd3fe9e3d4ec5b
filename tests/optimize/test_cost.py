"""Compiling for cost, with simulated models that read only the prompt."""

import asyncio
import json
import time
from pathlib import Path

import dspy
import pytest

import kit
from benchmarks import cost as benchmark
from kit.cli.compile_saving import decide
from kit.optimize.cost.selection import holds
from kit.testing import scripted_chat_model, scripted_lm
from tests.optimize.priced import CHEAP, DEAR, able, only_picks
from tests.providers import KEY, Providers
from tests.shapes import chain, exact, rows, two_steps

SPLITS = {"train": rows(12), "val": rows(12, 100), "test": rows(12, 200)}


def picks_once_taught(prompt):
    """No row is labelled with a topic, so only the other model's runs can teach it."""
    return (
        only_picks(prompt)
        if any("topic" in demo for demo in prompt.demos)
        else dict.fromkeys(prompt.output_fields, "?")
    )


def compiled(small, graph=None, *, prices=(DEAR, CHEAP), large=able, cache=False, **options):
    models = [
        scripted_lm(reply, name=name, price=price, cache=cache)
        for reply, name, price in zip((large, small), ("large", "small"), prices, strict=True)
    ]
    options = SPLITS | {"goal": "cost", "models": models, "workers": 1} | options
    with dspy.context(lm=models[0]):
        return kit.compile(graph or two_steps(), exact, **options), models


def choices(result):
    return [(line.model, bool(line.demos)) for line in result.predictors]


def test_each_call_site_gets_the_cheapest_model_that_holds_and_the_result_says_what_that_is_worth():
    result, _ = compiled(only_picks)
    cost, text = result.cost, str(result)
    assert choices(result) == [("small", False), (None, False)] and result.after.score == 1
    assert cost.saving.unit == "dollars" and cost.saving.interval[0] <= cost.saving.share <= cost.saving.interval[1]
    assert cost.saving.after == pytest.approx(result.after.per_row["dollars"]) and 0.45 < cost.saving.share < 0.5
    saved_a_run = cost.saving.before - cost.saving.after
    assert (cost.payback_runs - 1) * saved_a_run < result.usage.dollars <= cost.payback_runs * saved_a_run
    assert cost.parity.verdict == "unclear" and f"about {cost.parity.rows_needed} rows" in text and "payback" in text
    assert json.loads(json.dumps(result.to_dict()))["cost"]["payback_runs"] == cost.payback_runs
    assert decide(result, None).save


def test_the_strong_models_runs_teach_the_cheap_one():
    result, _ = compiled(picks_once_taught, tolerance=0.25)
    assert choices(result) == [("small", True), (None, False)] and result.verdict.startswith("as good")


def test_with_lm_each_call_site_is_saved_with_the_model_that_it_was_tested_on():
    result, _ = compiled(only_picks, lm=scripted_lm(able, name="given", price=(1, 1)), test=None)
    assert choices(result) == [("small", False), ("given", False)]


def test_nothing_changes_where_no_cheaper_program_holds():
    result, _ = compiled(lambda prompt: dict.fromkeys(prompt.output_fields, "?"))
    assert not result.changed and result.cost.saving is None and "No cheaper program" in result.notes[0]


def test_a_model_whose_replies_cannot_be_read_is_not_taken_for_a_cheap_one():
    result, _ = compiled(lambda prompt: "", val=rows(6, 100), test=None)
    assert not result.changed


def test_a_loss_that_only_the_test_shows_is_called_worse_and_not_saved():
    result, _ = compiled(lambda prompt: {"answer": "?", "topic": "?"} if "word20" in prompt.text else able(prompt))
    assert result.cost.parity.verdict == "worse" and decide(result, None)[:2] == (False, True)


def test_fewer_demos_compete_with_no_other_model():
    predict = dspy.Predict("question -> answer")
    predict.demos = rows(20, 500)
    result, _ = compiled(able, predict, models=None)
    assert choices(result) == [(None, False)] and result.cost.saving.share > 0.5


def test_a_shortcut_that_only_ties_with_the_model_competes():
    def labelled(numbers):
        things = [("pay my bill invoice", "money"), ("reset my login password", "access")]
        data = [{"question": f"{things[n % 2][0]} {n % 7} {n}", "answer": things[n % 2][1]} for n in numbers]
        return kit.examples(data, inputs="question")

    def sorts(prompt):
        return {"answer": "money" if "bill" in prompt.inputs["question"] else "access"}

    splits = {"train": labelled(range(100, 160)), "val": labelled(range(200, 212)), "test": labelled(range(300, 312))}
    result, _ = compiled(able, dspy.Predict("question -> answer"), large=sorts, models=None, **splits)
    assert result.after.score == 1 and result.after.shortcuts and result.cost.saving.share > 0.5


def test_free_models_compete_in_seconds_which_a_replay_keeps():
    def slow(prompt):
        time.sleep(0.05)
        return able(prompt)

    options = {"prices": (0, 0), "large": slow, "cache": True, "val": rows(6, 100), "test": rows(4, 200)}
    (first, _), (again, models) = compiled(only_picks, **options), compiled(only_picks, **options)
    assert first.cost.saving.unit == "seconds" and first.predictors[0].model == "small"
    assert not any(lm.prompts for lm in models) and again.cost.saving == first.cost.saving
    assert again.cost.payback_runs == pytest.approx(first.cost.payback_runs, abs=1)


def test_another_point_of_the_frontier_can_be_tested_or_saved():
    result, models = compiled(only_picks, test=None)
    frontier = result.cost.frontier
    assert [point.cost for point in frontier] == sorted(point.cost for point in frontier)
    assert frontier.chosen is not frontier[0] and frontier[-1] is frontier.original
    frontier.plot("picture.png")
    frontier[0].program.save("cheapest.json")
    assert Path("picture.png").read_bytes().startswith(b"\x89PNG")
    picked, _ = compiled(only_picks, point=0)
    assert (
        picked.program.saved().fingerprint()
        == kit.load("cheapest.json", two_steps(), models=models).saved().fingerprint()
    )
    assert picked.cost.parity.verdict == "worse" and decide(picked, None).save


def test_a_protected_group_is_not_traded_for_a_saving():
    def kinds(start):
        return [row.copy(kind="rare" if at == 0 else "usual") for at, row in enumerate(rows(12, start))]

    def misses_one(prompt):
        return (
            {"answer": "?"}
            if "topic" not in prompt.output_fields and prompt.inputs["topic"] == "word100"
            else able(prompt)
        )

    options = {"val": [row.with_inputs("question") for row in kinds(100)], "test": None, "tolerance": 0.3}
    assert choices(compiled(misses_one, **options)[0]) == [("small", False), ("small", False)]
    assert choices(compiled(misses_one, **options, protect="kind=rare")[0]) == [("small", False), (None, False)]


def test_for_score_a_call_site_moves_to_the_model_that_does_best():
    result, _ = compiled(able, large=only_picks, goal="score")
    assert result.predictors[1].model == "small" and result.comparison.verdict == "better" and result.cost is None


def test_a_budget_ends_the_search_with_nothing_unproven():
    result, _ = compiled(only_picks, budget=kit.Budget(calls=110))
    assert result.stopped and result.complete and result.after.score == 1


def test_langchain_call_sites_and_models_are_saved_with_no_key_and_served_as_tested():
    own = scripted_chat_model("never asked")

    def first(state):
        return {"topic": own.invoke([("system", "Repeat."), ("user", state["question"])]).text}

    def second(state):
        return {"answer": own.invoke([("system", "Shout."), ("user", state["topic"])]).text}

    def reply(prompt):
        text = prompt.messages[-1]["content"]
        return text.upper() if "Shout" in prompt.messages[0]["content"] else text

    graph = chain(first, second)
    with Providers(reply) as large, Providers(lambda prompt: prompt.messages[-1]["content"]) as small:
        models = [large.chat("openai", "gpt-4o"), small.chat("openai", "gpt-4o-mini")]
        splits = {"train": rows(4), "val": rows(6, 100)}
        result = asyncio.run(kit.acompile(graph, exact, **splits, lm=models[0], models=models, goal="cost"))
        result.program.save("cheap.json")
        text = Path("cheap.json").read_text()
        assert KEY not in text and "127.0.0.1" not in text
        with pytest.raises(kit.KitError, match="cannot rebuild"):
            kit.load("cheap.json", graph)
        sent = len(large.requests), len(small.requests)
        assert kit.load("cheap.json", graph, models=models).graph.invoke({"question": "new"})["answer"] == "NEW"
        assert (len(large.requests), len(small.requests)) == (sent[0] + 1, sent[1] + 1)
    assert not own.prompts


def test_a_local_model_from_the_hub_is_rebuilt_from_the_file_alone(lm):
    program = kit.GraphProgram(two_steps()).discover(rows(1))
    program.predictors()[0].lm = kit.lm("local:someone/Tiny", max_tokens=9)
    program.save("tiny.json")
    loaded = kit.load("tiny.json", two_steps())
    assert loaded.predictors()[0].lm.engine.source == "someone/Tiny"
    assert loaded.saved().fingerprint() == program.saved().fingerprint()
    program.predictors()[0].lm = kit.lm("local:someone/Tiny", context=512)
    program.save("short.json")
    with pytest.raises(kit.KitError, match="cannot rebuild"):
        kit.load("short.json", two_steps())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"goal": "cheap"}, '"score" or "cost"'),
        ({"tolerance": 2}, "0.02 for two points"),
        ({"goal": "score", "tolerance": 0.1}, "--goal cost"),
        ({"models": "local"}, "takes a list"),
        ({"models": ["local", "local"]}, "could not tell apart"),
        ({"prices": (DEAR, None)}, "price of small is unknown"),
        ({"prices": (None, CHEAP), "models": None}, "price of large is unknown"),
        ({"optimizer": "labeled"}, "Only Race"),
    ],
)
def test_bad_options_are_refused_with_their_mend(options, error):
    with pytest.raises(kit.KitError, match=error):
        compiled(able, **options)


def test_a_loss_on_the_validation_rows_must_be_within_the_tolerance_by_more_than_luck():
    assert holds([1, -1] * 5, 0) and holds([-1] * 2 + [0] * 198, 0.02)
    assert not holds([-1] * 22 + [1] * 20 + [0] * 158, 0.02)


def test_five_call_sites_come_near_the_best_assignment_in_a_twentieth_of_the_calls():
    ours, everything = benchmark.compared(benchmark.World(1000), val_rows=40)
    assert ours.cost <= 1.1 * everything.cost and 20 * ours.calls <= everything.calls
