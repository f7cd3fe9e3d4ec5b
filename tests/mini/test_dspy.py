import itertools
import json
import random
import zlib
from typing import Literal

import dspy
import pytest

from evals.versus.bridge import mini_signature, on_the_minis
from evals.versus.simulated import in_either_format
from kit.mini import modules, optimizers, signatures
from kit.mini.modules import LM, BestOfN, Example, Module, Predict, Reply, context
from kit.mini.signatures import ParseError, Signature
from kit.models.short import ShortAdapter
from kit.private.dspy.providers import IS_3_4
from kit.testing import ModelServer, scripted_lm

VALUES = {str: "naïve <b>\ntext", int: 3, float: 0.5, bool: False, Literal["warm", "cold"]: "cold"}


def saying(*texts):
    replies = iter(texts)
    return LM("scripted", lambda messages, **options: Reply(next(replies)))


def playing(*replies):
    script = itertools.cycle(replies)
    return scripted_lm(in_either_format(lambda prompt: next(script)))


def sent(lm):
    return [prompt.messages for prompt in lm.prompts]


@pytest.mark.parametrize("style", ["xml", "retry", "short"])
@pytest.mark.parametrize("seed", range(15))
def test_random_signatures_send_the_same_bytes_and_read_the_same_values(seed, style):
    rng = random.Random(seed)
    kinds = {name: rng.choice(list(VALUES)) for name in "abcde"[: rng.randint(2, 5)]}
    inputs = list(kinds)[: rng.randrange(1, len(kinds))]
    fields = {
        name: (kind, (dspy.InputField if name in inputs else dspy.OutputField)(**rng.choice([{}, {"desc": "Note."}])))
        for name, kind in kinds.items()
    }
    signature = dspy.Signature(fields, rng.choice([None, "Do it.\n\nWith care."]))
    values = {name: VALUES[kind] for name, kind in kinds.items()} | {"reasoning": "Think."}
    demos = [{name: value for name, value in values.items() if rng.random() < 0.8} for _ in range(4)]
    reasoning = dspy.OutputField(desc=modules.ChainOfThought.reasoning.description)
    reasoning.annotation = str
    plain = dspy.Predict(signature), Predict(mini_signature(signature))
    thinking = dspy.ChainOfThought(signature, reasoning), modules.ChainOfThought(mini_signature(signature))
    replies = {"xml": [values], "retry": ["Sorry?", values], "short": [json.dumps(values)]}[style]

    results = []
    for program in rng.choice([plain, thinking]):
        program.named_predictors()[0][1].demos = demos
        lm = playing(*replies)
        with dspy.context(lm=lm, adapter=ShortAdapter() if style == "short" else None), on_the_minis():
            prediction = program(**{name: values[name] for name in inputs})
        results.append((sent(lm), {name: str(value) for name, value in prediction.items()}))
    assert results[0] == results[1]
    assert len(results[0][0]) == 1 + (style == "retry")


def test_a_signature_from_text():
    text = "context, question -> answer, sure: bool"
    assert Signature.parse(text, "Say.") == mini_signature(dspy.Signature(text, "Say."))
    assert Signature.parse("a -> b: x | y", "Pick.", b="One.").outputs[0] == signatures.Field(
        "b", str, "One.", ("x", "y")
    )


@pytest.mark.parametrize("text", ["question", "a -> b -> c", "a ->", "a -> a", "a -> b: list"])
def test_a_bad_signature_is_refused(text):
    with pytest.raises(ValueError, match=r"arrow|not a field|twice"):
        Signature.parse(text)


@pytest.mark.parametrize("second", ["", "{", '{"n": 1.5}', '{"n": null}'])
def test_a_reply_gets_one_retry(second):
    with context(lm=(lm := saying("<n>many</n>", second))), pytest.raises(ParseError):
        Predict("q -> n: int")(q="How many?")
    assert len(lm.history) == 2
    assert "How many?" in lm.inspect_history()
    assert "<n>many</n>" in lm.inspect_history(2)


def test_a_missing_input_or_model_is_named():
    with pytest.raises(TypeError, match="needs q"):
        Predict("q -> a")(question="?")
    with pytest.raises(RuntimeError, match="no model"):
        Predict("q -> a")(q="?")


def test_predictors_are_found_once_wherever_they_are_held():
    program = Module()
    program.first, program.steps = Predict("a -> b"), [modules.ChainOfThought("b -> c")]
    program.table = {"best": BestOfN(Predict("c -> d"), 2, max, 1), "again": program.first, "loop": program}
    assert [name for name, _ in program.named_predictors()] == ["first", "steps[0].predict", "table['best'].module"]


@pytest.mark.parametrize(("threshold", "calls", "best"), [(2, 2, 2), (9, 4, 3)])
def test_best_of_n_is_dspys(threshold, calls, best):
    for library in dspy, modules:
        program = library.BestOfN(library.Predict("q -> n: int"), 4, lambda inputs, out: out.n, threshold)
        lm, trace = playing(*({"n": n} for n in (1, 2, 3, 0))), []
        with dspy.context(lm=lm, trace=trace), on_the_minis(), context(trace=trace):
            assert program(q="?").n == best
        assert [prompt.temperature for prompt in lm.prompts] == [1] * calls
        assert [outputs.n for _, _, outputs in trace] == [best]


def test_the_mini_talks_to_a_server_by_itself():
    with ModelServer("<answer>Paris</answer>", key="secret") as server:
        with context(lm=(lm := modules.chat_server("small", server.url, "secret"))):
            assert BestOfN(Predict("question -> answer"), 2, lambda *_: 1, 1)(question="Where?").answer == "Paris"
        assert lm.history[0].reply.input_tokens > 0


def two_steps(library):
    parse = dspy.Signature if library is dspy else Signature.parse

    class Program(library.Module):
        def __init__(self):
            self.think = library.Predict(parse("question -> hint", "Give a hint."))
            self.finish = library.Predict(parse("hint -> answer", "Answer."))

        def forward(self, question):
            for _ in range(1 if IS_3_4 else 3):  # DSPy 3.4 picks among the calls of a loop by a hash of its own.
                question = self.think(question=question).hint
            return self.finish(hint=question)

    return Program()


@in_either_format
def by_chance(prompt):
    number = zlib.crc32(prompt.text.encode())
    return {"hint": str(number % 97), "answer": "no" if number % (2 if prompt.demos else 5) else "yes"}


def correct(example, prediction, trace=None):
    return example.answer == prediction.answer


def demos_of(program):
    return {
        name: [{key: value for key, value in demo.items() if key != "augmented"} for demo in predictor.demos]
        for name, predictor in program.named_predictors()
    }


@pytest.mark.parametrize(
    ("mini", "real", "options"),
    [
        (optimizers.LabeledFewShot, dspy.LabeledFewShot, {"k": 3}),
        (optimizers.BootstrapFewShot, dspy.BootstrapFewShot, {"metric": correct}),
        (optimizers.BootstrapFewShot, dspy.BootstrapFewShot, {"metric": correct, "max_labeled_demos": 0}),
        (optimizers.BootstrapFewShot, dspy.BootstrapFewShot, {"metric": correct, "max_labeled_demos": 6}),
        (
            optimizers.RandomSearch,
            dspy.BootstrapFewShotWithRandomSearch,
            {"metric": correct, "num_candidate_programs": 3, "max_labeled_demos": 2},
        ),
    ],
)
def test_an_optimizer_picks_the_demos_that_dspy_picks(mini, real, options):
    picked = []
    for optimizer, library in (mini, modules), (real, dspy):
        rows = [library.Example(question=f"q{n}", answer="yes").with_inputs("question") for n in range(18)]
        splits = {"trainset": rows[:12]} | ({"valset": rows[12:]} if mini is optimizers.RandomSearch else {})
        student = two_steps(library)
        with dspy.context(lm=scripted_lm(by_chance)), on_the_minis():
            picked.append(demos_of(optimizer(**options).compile(student, **splits)))
        assert not any(demos_of(student).values())
    assert picked[0] == picked[1]
    assert all(picked[0].values())


def test_the_teacher_never_sees_the_row_that_it_is_answering():
    rows = [Example(question=f"q{n}", answer=f"label{n}").with_inputs("question") for n in range(4)]
    with context(lm=(lm := saying(*["<answer>?</answer>"] * 4))):
        optimizers.BootstrapFewShot(correct).compile(Predict("question -> answer"), trainset=rows)
    shown = [[row.answer in str(call.messages) for row in rows] for call in lm.history]
    assert shown == [[asked != other for other in range(4)] for asked in range(4)]
