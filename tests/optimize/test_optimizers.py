"""Every optimizer that DSPy ships either works through `kit.compile` or is refused before any call."""

import importlib
import inspect
import pkgutil

import dspy
import pytest
from dspy import teleprompt

import kit
from kit.testing import scripted_lm
from tests.shapes import State, chain, exact, learner, rows, two_steps

SPLITS = {"train": rows(6), "val": rows(3, 100), "test": rows(6, 200)}


def writes(prompt):
    fields = {name: {"second:topic->answer": "SHOUT"} if "advice" in name else "SHOUT" for name in prompt.output_fields}
    return fields or "```\nSHOUT\n```"


WORKING = {
    "LabeledFewShot": lambda writer: dspy.LabeledFewShot(),
    "BootstrapFewShot": lambda writer: dspy.BootstrapFewShot(exact),
    "BootstrapFewShotWithRandomSearch": lambda writer: dspy.BootstrapRS(exact, num_candidate_programs=1),
    "BootstrapFewShotWithOptuna": lambda writer: dspy.BootstrapFewShotWithOptuna(exact, num_candidate_programs=2),
    "InferRules": lambda writer: dspy.InferRules(num_candidates=2, metric=exact),
    "COPRO": lambda writer: dspy.COPRO(prompt_model=writer, metric=exact, breadth=2, depth=1),
    "MIPROv2": lambda writer: dspy.MIPROv2(exact, prompt_model=writer),
    "GEPA": lambda writer: dspy.GEPA(lambda e, p, *rest: exact(e, p), max_metric_calls=40, reflection_lm=writer),
    "SIMBA": lambda writer: dspy.SIMBA(metric=exact, max_steps=2, num_candidates=2, prompt_model=writer),
}
TRAINING = {"BootstrapFinetune", "BetterTogether"}  # These are in tests/training.


def shipped():
    found = {"GEPA": dspy.GEPA}
    for module in pkgutil.iter_modules(teleprompt.__path__, "dspy.teleprompt."):
        for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
            if kind.__module__ == module.name and issubclass(kind, teleprompt.Teleprompter):
                found[name] = kind
    return {name: kind for name, kind in found.items() if kind.compile is not teleprompt.Teleprompter.compile}


@pytest.mark.parametrize("name", sorted(shipped().keys() - WORKING.keys() - TRAINING))
def test_the_rest_are_refused_before_any_call(name, lm):
    with pytest.raises(kit.KitError, match=name):
        kit.compile(two_steps(), exact, **SPLITS, optimizer=object.__new__(shipped()[name]))
    assert not lm.prompts


@pytest.mark.parametrize("name", WORKING)
def test_what_an_optimizer_makes_is_saved_and_the_graph_is_left_alone(name):
    model = scripted_lm(lambda prompt: writes(prompt) if "examples_text" in prompt.inputs else learner(prompt))
    predict = dspy.Predict("question -> answer")
    graph, instructions = chain(("second", kit.node(predict)), state=State), predict.signature.instructions
    with dspy.context(lm=model):
        result = kit.compile(graph, exact, **SPLITS, optimizer=WORKING[name](scripted_lm(writes)), workers=1)
        result.program.save("tuned.json")
        result.program(question="new")
        kit.load("tuned.json", graph).graph.invoke({"question": "new"})
    assert model.prompts[-1].messages == model.prompts[-2].messages
    assert result.after.score == 1 or name == "SIMBA"
    assert (predict.signature.instructions, predict.demos) == (instructions, [])


def test_optimizers_that_would_fail_on_the_way_are_refused_first(lm):
    class NeedsMore:
        def compile(self, student, *, trainset, rounds):
            return student

    for optimizer, mend in ((NeedsMore(), "rounds"), (dspy.MIPROv2(exact, auto=None), 'auto="light"')):
        with pytest.raises(kit.KitError, match=mend):
            kit.compile(two_steps(), exact, **SPLITS, optimizer=optimizer)
    with dspy.context(lm=None), pytest.raises(kit.KitError, match="reflection_lm"):
        kit.compile(two_steps(), exact, **SPLITS, optimizer="gepa")
    assert not lm.prompts
